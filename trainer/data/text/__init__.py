"""Text and chats as tokens, and the pipelines that train on them."""
