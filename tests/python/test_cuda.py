"""Runs each function of on_stand_in.py in a process of its own, which has the stand-in driver."""

import re
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("on_stand_in.py")


@pytest.mark.parametrize("case", re.findall(r"^def case_(\w+)", CASES.read_text(), re.MULTILINE))
def test_on_the_stand_in(python, stand_in, case):
    code = f"""
        import runpy
        cases = runpy.run_path({str(CASES)!r})
        cases["case_{case}"]()
        print(cases["what_is_left"]())
    """
    assert python(stand_in, code) == "[0, 0, 0]"
