"""Chat templates, each with a trait that real ones have. All take the special tokens <s> and </s>."""

_GENERATION_PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"

PLAIN = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}" + _GENERATION_PROMPT

DEFAULT_SYSTEM = PLAIN.replace("<s>", "<s>{% if messages[0].role != 'system' %}[system]Be kind.</s>{% endif %}")

TOOLS = (
    "<s>{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% if mood %}[mood]{{ mood }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "</s>{% endfor %}" + _GENERATION_PROMPT
)

# The full stop after each turn lies outside the tags.
TAGGED = (
    "<s>{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}.{% endfor %}" + _GENERATION_PROMPT
)

DROPS_OLD_REASONING = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('(done)')[-1]")

# The generation prompt opens a thought that the finished turn doesn't show.
OPENS_A_THOUGHT = PLAIN.replace("[assistant]", "[assistant](think)")

# What precedes an answer changes once the answer is there.
NUMBERS_FROM_THE_END = PLAIN.replace("[{{ m.role }}]", "{{ loop.revindex }}[{{ m.role }}]")

# Only the next turn's marker ends an answer: <image> opens a question, and <s> a tool's result.
ENDS_WITH_NEXT_MARKER = (
    "{% for m in messages %}{{ {'user': '<image>', 'tool': '<s>'}.get(m.role, '[assistant]') }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}"
    "{% endfor %}" + _GENERATION_PROMPT
)

PARTS = PLAIN.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}",
)
