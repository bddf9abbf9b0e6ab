import pytest

from kit.data import template


@pytest.mark.parametrize(
    ("text", "names", "filled"),
    [
        ("{prompt} on {Topic}{empty}", ["prompt", "Topic", "empty"], "{topic}? on maps"),
        ("{choices[0]} {choices[-1]} {choices[2]}", ["choices"], "x y {choices[2]}"),
        ("{meta.level} {meta[level]} {meta['level']}", ["meta"], "3 3 3"),
        (
            r'\boxed{} \boxed{N} \frac{a}{b} x^{n} {"a": 1} {0}',
            [],
            r'\boxed{} \boxed{N} \frac{a}{b} x^{n} {"a": 1} {0}',
        ),
        ("{tpoic} {topic.upper}", ["tpoic", "topic"], "{tpoic} {topic.upper}"),
    ],
)
def test_a_template_fills_what_names_a_value_and_leaves_other_braces(text, names, filled):
    values = {"prompt": "{topic}?", "topic": "maps", "empty": None, "choices": ["x", "y"], "meta": {"level": 3}}
    assert template.names(text) == names
    assert template.fill(text, values) == filled
