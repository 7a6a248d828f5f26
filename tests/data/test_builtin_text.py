import hashlib

from jaxkv.data.builtin_text import get_builtin_text


def test_text_is_fixed():
    """Stored runs on the default data are identified by its tokens, on every version of Python."""
    assert hashlib.sha256(get_builtin_text().encode()).hexdigest().startswith("1a920f0a8bedc6f3")
