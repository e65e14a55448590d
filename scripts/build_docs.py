"""Builds the manual's site from the repository's Markdown pages and a generated reference.

The pages are copied with the repository's own layout, so a link that works on a git host works on the site.
"""

import ast
import contextlib
import dataclasses
import io
import json
import pathlib
import pkgutil
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Iterator

import griffe

from scripts import public_api
from trainer import __main__ as commands
from trainer import main as launcher

ROOT = pathlib.Path(__file__).resolve().parents[1]
SOURCES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE", "docs", "configs", "experiments")
LOCAL_LINK = re.compile(r'href="([\w.-][\w./-]*)["#]')
REMOTE_FILE = re.compile(r"""<(?!a\b)\w+[^>]*\b(src|href)=["']?(https?:)?//[^>]*>""")


class Docstrings(griffe.Extension):
    """Completes the docstrings as the site's generator loads them."""

    def __init__(self) -> None:
        classes = [value for value in public_api.public_names().values() if isinstance(value, type)]
        self.classes = {f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes}

    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        """Renames `Example:`, because griffe shows doctests as code only under `Examples:`."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"^Example:$", "Examples:", obj.docstring.value, flags=re.MULTILINE)

    def on_function(self, *, func: griffe.Function, **_: object) -> None:
        """Gives a method that has no docstring the docstring of the method that it overrides."""
        if not func.docstring and isinstance(func.parent, griffe.Class):
            overridden = (base.members[func.name] for base in func.parent.mro() if func.name in base.members)
            func.docstring = next((method.docstring for method in overridden if method.docstring), None)

    def on_class(self, *, cls: griffe.Class, **_: object) -> None:
        """Lists every field of a public class, inherited ones too, with its type and default."""
        if not (cls.docstring and (live := self.classes.get(cls.path)) and (fields := public_api.fields(live))):
            return
        rows = [
            griffe.DocstringParameter(name, description=text, annotation=_type(cls, name), value=_default(live, name))
            for name, text in fields.items()
        ]
        sections = cls.docstring.parsed
        old = next((section for section in sections if isinstance(section, griffe.DocstringSectionAttributes)), None)
        sections.insert(sections.index(old) if old else 1, griffe.DocstringSectionParameters(rows, title="Fields:"))
        if old:
            old.value = [attribute for attribute in old.value if attribute.name not in fields]
            if not old.value:
                sections.remove(old)


def _type(cls: griffe.Class, field: str) -> str | griffe.Expr | None:
    declarations = (base.members.get(field) for base in (cls, *cls.mro()))
    return next((found.annotation for found in declarations if getattr(found, "annotation", None)), None)


def _default(cls: type, name: str) -> str | None:
    """Returns a field's default as text, or `None` if the field is required."""
    if not dataclasses.is_dataclass(cls):
        return _short(cls._field_defaults[name]) if name in cls._field_defaults else None
    (field,) = (field for field in dataclasses.fields(cls) if field.name == name)
    if field.default_factory is not dataclasses.MISSING:
        return _short(field.default_factory())
    return None if field.default is dataclasses.MISSING else _short(field.default)


def _short(value: object) -> str:
    """Like `repr`, but names functions and classes, and leaves out a dataclass's own defaults."""
    if hasattr(value, "__name__"):
        return value.__name__
    if dataclasses.is_dataclass(value):
        given = [(field, vars(value).get(field.name, field.default)) for field in dataclasses.fields(value)]
        changed = [f"{f.name}={_short(v)}" for f, v in given if _short(v) != _default(type(value), f.name)]
        return f"{type(value).__name__}({', '.join(changed)})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_short(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list) and any(map(dataclasses.is_dataclass, value)):
        return f"[{', '.join(map(_short, value))}]"
    return re.sub(r"<[\w.]+\.(\w+) object at \w+>", r"\1()", repr(value))


def module_pages() -> Iterator[tuple[str, str]]:
    """Yields the name and text of a page for each module that has public names of its own."""
    by_module: dict[str, list[str]] = {}
    for name in sorted(public_api.public_names()):
        by_module.setdefault(name.rpartition(".")[0], []).append(name)
    for module, names in by_module.items():
        yield module, "\n\n".join([f"# {module}", pkgutil.resolve_name(module).__doc__, *(f"::: {n}" for n in names)])


def commands_page() -> str:
    """Returns a page with the help of every command."""
    helps = {"python -m trainer.main": _help(launcher.main)}
    for name in re.findall(r"^    (\w+)", _help(commands.main), re.MULTILINE):
        helps[f"python -m trainer {name}"] = _help(commands.main, name)
    return "# Commands\n" + "".join(f"\n## {name}\n\n```text\n{text}```\n" for name, text in helps.items())


def _help(main: Callable[[list[str]], int], *words: str) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([*words, "--help"])
    if not output.getvalue():
        sys.exit(f"{main.__module__} {' '.join(words)} --help prints nothing.")
    return output.getvalue()


def configs_page() -> str:
    """Returns a page with the summary and the source of every shipped config."""
    page = "# Shipped configs\n\nRun one with `--cfg=NAME`. Add `--help` to list its fields with their values.\n"
    for file in sorted(ROOT.glob("configs/*.py")):
        source = file.read_text(encoding="utf-8")
        summary = ast.get_docstring(ast.parse(source)).split("\n\n")[0]
        page += f"\n## {file.stem}\n\n{summary}\n\n```python\n{source}```\n"
    return page


def notebook_page(file: pathlib.Path) -> str:
    """Returns a notebook's cells as one page, which ends with a link to the notebook itself."""
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(file.read_bytes())["cells"]]
    parts = [f"```python\n{source}\n```" if kind == "code" else source for kind, source in cells]
    return "\n\n".join([*parts, f"[Download this page as a notebook]({file.name}).\n"])


def gather(folder: pathlib.Path) -> None:
    """Writes all of the site's pages to `folder`, with the files that they may link to."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "reference").mkdir(parents=True)
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "runs", ".*"))
        else:
            shutil.copy(ROOT / name, folder)
    for notebook in folder.glob("docs/*.ipynb"):
        notebook.with_suffix(".md").write_text(notebook_page(notebook), encoding="utf-8")
    for name, text in [*module_pages(), ("commands", commands_page()), ("configs", configs_page())]:
        (folder / "reference" / f"{name}.md").write_text(text, encoding="utf-8")


def main() -> int:
    """Builds the site. It fails on a broken link, a page missing from the navigation, or a file on another host."""
    project = tomllib.loads((ROOT / "zensical.toml").read_text(encoding="utf-8"))["project"]
    gather(folder := ROOT / project["docs_dir"])
    listed = {page for group in project["nav"] for pages in group.values() for page in pages}
    pages = {
        page.relative_to(folder).as_posix() for part in ("docs", "reference") for page in folder.glob(f"{part}/*.md")
    }
    if wrong := sorted((pages - listed) | {page for page in listed if not (folder / page).exists()}):
        sys.exit(f"The nav in zensical.toml and the pages disagree about {', '.join(wrong)}.")
    command = [sys.executable, "-m", "zensical", "build", "--clean", "--strict"]
    if status := subprocess.run(command, cwd=ROOT).returncode:
        return status
    for page in (ROOT / project["site_dir"]).rglob("*.html"):
        html = page.read_text(encoding="utf-8")
        if tag := REMOTE_FILE.search(html):
            sys.exit(f"{page} loads a file from another host: {tag[0]}")
        for target in set(LOCAL_LINK.findall(html)):  # Zensical checks only the links to other pages.
            if not (page.parent / target).exists():
                sys.exit(f"{page} links to {target}, which is not part of the site.")
    print(f"The manual is in {project['site_dir']}/index.html")
    return 0


if __name__ == "__main__":
    sys.exit(main())
