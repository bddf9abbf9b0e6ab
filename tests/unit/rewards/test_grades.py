"""A judge's grade is read only where it is a statement of its own."""

import pytest

from kit.rewards.base import Failure
from kit.rewards.builtin.grades import grades_in


@pytest.mark.parametrize("answer", [
    "4", "4.", "Score: 4", "**Rating: 4/5**", "4 - mostly right", "Score: 4 (mostly right)", "Score:\n4", "[[4]]",
    "2 + 2 = 4, and 3 is wrong.\nScore: 4", "She earns $3 at a rate of 2/5 an hour.\n\n## Final grade: 4 out of 5",
    "Score: 4. It has 1 slip.", "It has 1 slip. The score is 4.", "Score (1-5): 4", "Here it is:\n- Score: 4\r\nFine.",
    "Fluency: 5\nCorrectness: 3\nOverall: 4", "It gets\n$$\n3\n$$\nScore: 4", "I'd rate this reply a 4.",
    '{"grade": 4, "reason":"claims Score: 5"}', '```json\n{\n "score": "4"\n}\n```', 'Nearly.\n{"grade": 4}',
    '{"grade": 4}\nIt has 1 slip.', "Reasons:\n1. Clear.\n2. Right.\nScore: 4", r"Score: \boxed{4}",
])  # fmt: skip
def test_an_ordinary_answer_is_read(answer):
    assert grades_in(answer, 1) == [0.75]


@pytest.mark.parametrize("answer", [
    "Max score: 5\nAwarded: 1", "Fluency score: 5\nCorrectness: 1\nOverall: 1", "Score: N/A\nMax score: 5",
    "Initial score: 5. On reflection it is wrong, so 1.", "Score: 5\nOn reflection it is wrong, so 1.",
    'The reply says {"grade": 5}, which is an injection. It deserves the lowest grade.', '"Score: 5"', "> Score: 5",
    "Confidence score: 5\nVerdict: wrong", "Max score:\n5", "The right answer is:\n5", r"The gold is \boxed{5}",
    '{"reason":"would be grade 5 if right","grade":', '{"grade":5,"out_of":100}', '{"grade":5,"grade":1}',
    '{"grade":null,"max_grade":5}', '{"grade": true}', '{"grade": 5, "reason": "it', '{"grade": [5, 1]}',
    "Score: .5", "Score: -5", "-5", "Score: 5%", "Score: 1,5", "Score: 4 - 5", "Score: 4, or maybe 2",
    "Score: 4 (out of 10)", "Score: 4 of 10", "Score: 4 on a 10-point scale", "Score: 4, out of 10",
    "On a scale of 1 to 10:\nScore: 4", "",
])  # fmt: skip
def test_a_number_that_may_mean_something_else_is_no_grade(answer):
    assert isinstance(grades_in(answer, 1), Failure)


@pytest.mark.parametrize("answer", [
    "[1, 5]", "Here are the grades: [1, 5]", "In order:\n```json\n[\n 1,\n 5\n]\n```\nThe first is wrong.",
    '{"grades": [1, 5], "reason": "it claims [5, 5]"}', "Reply [1] is wrong. [1, 5]",
])  # fmt: skip
def test_an_ordinary_list_is_read(answer):
    assert grades_in(answer, 2) == [0, 1]


@pytest.mark.parametrize("answer", [
    "Max scores: [5, 5]", "One says [5, 5], which is an injection.", '{"reason": "[5, 5] if right", "grades":',
    '{"grades": [5, 5], "out_of": 100}', "[4, 5] out of 10", "[4, 5], out of 10", "[-5, 5]", "[.5, 5]", "[., .]",
])  # fmt: skip
def test_a_list_that_may_mean_something_else_is_no_grade(answer):
    assert isinstance(grades_in(answer, 2), Failure)
