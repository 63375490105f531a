import re
from pathlib import Path

from tests.gpu.test_caches import CASES

TESTS = Path(__file__).parent
TABLE = (TESTS.parent / "docs" / "support.md").read_text()


def test_every_test_that_the_support_table_names_exists():
    source = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    assert set(re.findall(r"`(test_\w+)`", TABLE)) <= set(re.findall(r"def (test_\w+)", source))


def test_the_support_table_has_every_case_of_the_cache_tests_and_no_other():
    assert set(re.findall(r"`\[([\w-]+)\]`", TABLE)) == set(CASES)
