"""Rows in the shapes of well-known datasets. It imports nothing of the kit, so any release can read them."""

CITIES = ["Oslo", "Lima", "Rome"]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Brest"}}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def _rows(make):
    return [make(i) for i in range(30)]


def _told(i):
    return {"role": "system", "content": f"Text {i}."}


# Each is a reward's name, the rows, and fields of Data. Edition 1 reads these as they were meant.
PLAIN = {
    "worked": ("correctness", _rows(lambda i: {"question": f"{i} + 1?", "answer": f"Add.\n#### {i + 1}"}), {}),
    "operands": ("correctness", _rows(lambda i: {"question": f"{i} - 1?", "a": i, "b": 1, "answer": i % 2}), {}),
    "chats": ("rouge", _rows(lambda i: {"messages": [_told(0), user(f"q{i}"), assistant("r")], "correct": True}), {}),
    "spaced parts": ("own", _rows(lambda i: {"prompt": [user([{"text": "Say "}, {"text": str(i)}])]}), {}),
    "dict golds": ("own", _rows(lambda i: {"text": f"note {i}", "answer": {"name": "Ana", "age": i}}), {}),
    "classes": (
        "correctness",
        _rows(lambda i: {"prompt": f"Is {i} odd or even?", "choices": ["even", "odd"], "answer": "odd"}),
        {},
    ),
    "templated": (
        "correctness",
        _rows(lambda i: {"question": f"q{i}", "choices": CITIES, "system": "Hm.", "answer": i % 3}),
        {"template": r"{prompt} {Choices} {Prompt} \boxed{}"},
    ),
}
# Edition 1 loses a part of these.
RICH = {
    "choices": ("correctness", _rows(lambda i: {"question": f"q{i}", "options": CITIES, "answer": i % 3}), {}),
    "alpaca": (
        "rouge",
        _rows(lambda i: {"instruction": f"Sort {i % 10}.", "input": f"{i}, 2", "output": "2"}),
        {"prompt": "instruction"},
    ),
    "system column": ("correctness", _rows(lambda i: {"system": "Be terse.", "question": f"q{i}", "answer": 1}), {}),
    "system turns": ("own", _rows(lambda i: {"prompt": [_told(i), user(f"Sum up {i % 10}.")]}), {}),
    "nested gold": ("own", _rows(lambda i: {"prompt": [user(f"q{i}")], "reward_model": {"ground_truth": "5"}}), {}),
    "list golds": ("correctness", _rows(lambda i: {"question": f"q{i}", "answer": ["x", "y"][: i % 2 + 1]}), {}),
    "chat golds": ("rouge", _rows(lambda i: {"prompt": [user(f"q{i}")], "completion": [assistant("r")]}), {}),
    "parts": ("own", _rows(lambda i: {"prompt": [user([{"type": ["image", "text"][i % 2]}, {"text": str(i)}])]}), {}),
    "tools": (
        "own",
        _rows(
            lambda i: {
                "messages": [user(f"q{i}"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "4"}][
                    : i % 3 + 1
                ]
            }
        ),
        {},
    ),
    "indexes": (
        "own",
        _rows(lambda i: {"question": f"q{i}", "choices": CITIES}),
        {"template": "{prompt} {choices} {choices[0]}"},
    ),
}


# From the release: the fingerprint, the held-out rows' positions among those kept, and the drops.
RELEASED = {
    "worked": ("ec645d62ea102b7a", [4, 11, 20], {}),
    "operands": ("a55888601ee30ae6", [2, 18, 25], {}),
    "chats": ("f088a7ee507d934f", [2, 14, 25], {}),
    "spaced parts": ("5c6e5983cf847a21", [2, 9, 25], {}),
    "dict golds": ("7b7c48de4bf44aa4", [2, 12, 20], {}),
    "classes": ("9d1a98e36e77bb4e", [1, 18, 22], {}),
    "templated": ("d1dff30e68c0e03a", [5, 13, 16], {}),
    "choices": ("2073125c69aca2ef", [2, 14, 25], {}),
    "alpaca": ("1d25f47962216d30", [1, 2, 4], {"same prompt as a held-out row": 6}),
    "system column": ("569bed19d5e0a3fd", [2, 14, 25], {}),
    "system turns": ("41780832fd07cfff", [1, 5, 7], {"same prompt as a held-out row": 6}),
    "nested gold": ("12d307d00fc2306b", [2, 14, 25], {}),
    "list golds": ("1805f054044cfedc", [1, 7, 13], {"gold has no final answer": 15}),
    "chat golds": ("b18be76dd340bcc2", [2, 14, 25], {}),
    "parts": ("aea63e3a2c852b18", [0, 18, 27], {}),
    "tools": (
        "2ba319ea36bdc309",
        [2, 5, 17],
        {"prompt is neither text nor a chat of system, user and assistant turns": 10},
    ),
    "indexes": ("de4f07489c76dc8b", [6, 14, 15], {}),
}
