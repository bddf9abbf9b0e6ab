"""Teach Qwen3-1.7B to think in Indonesian, and still get hard maths right."""

import re

from kit import GRPO, Data, Eval, Lora, Model, Recipe, rewards

# Short words that any paragraph has. For another language, change this list and the system prompt.
WANTED = set("ada adalah akan atau bisa dalam dan dari dengan di ini itu jadi jika karena ke kita maka pada sehingga "
             "tidak untuk yang".split())  # fmt: skip
ENGLISH = set("and are be but can for have if is it let of so that the then this to we which with".split())
ENOUGH = 8  # different words, so that repeating one earns little


def language(completion):
    """The share of the thinking's common words that are Indonesian. Each Chinese character counts against it."""
    words = re.findall(r"[a-z]+|[一-鿿]", rewards.thinking_in(completion).lower())
    wanted = [word for word in words if word in WANTED]
    others = [word for word in words if word in ENGLISH or not word.isascii()]
    return len(wanted) / max(len(wanted) + len(others), 1) * min(len(set(wanted)) / ENOUGH, 1)


def good_reply(row):
    thinking = "Kita mulai dari yang ada di soal.\nJika ini benar, maka hasilnya bisa dihitung dengan mudah."
    return f"<think>\n{thinking}\n</think>\n\\boxed{{{row['answer']}}}"


recipe = Recipe(
    model=Model("Qwen/Qwen3-1.7B", bits=4, lora=Lora(rank=32, alpha=64)),
    data=Data(
        "open-r1/DAPO-Math-17k-Processed",
        config="en",
        prompt="prompt",
        answer="solution",
        system="Berpikirlah dalam bahasa Indonesia. Tulis jawaban akhir di dalam \\boxed{}.",
        good_reply=good_reply,
    ),
    rewards=[language, (rewards.correctness(), 2.0)],
    grpo=GRPO(steps=200, group_size=8, max_prompt_tokens=384, max_new_tokens=2048, min_p=0.1),
    eval=Eval(metric="language"),
)
