import pytest

from jaxgmm.display import printable


@pytest.mark.parametrize("escape", [r"\n", r"\x1b", r"\x9b", r"\u2028", r"\u202e", r"\udc80"])
def test_what_would_disturb_a_display_is_escaped(escape):
    character = escape.encode().decode("unicode_escape")
    assert printable(f"a{character}b") == f"a{escape}b"


@pytest.mark.parametrize("name", ["Zoë", "山田\u3000太郎", "گل\u200cچین", r"$\alpha$ <b>"])
def test_names_in_any_script_are_left_alone(name):
    assert printable(name) == name
