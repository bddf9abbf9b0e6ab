"""Drafts for tasks whose replies are run: Python and SQL."""

import builtins
import json
import re
from pathlib import Path
from typing import Any

from kit.data.mapping.columns import Columns, cell, column_names, first_of, named
from kit.recipe.loading import literal
from kit.rewards.builtin import suites
from kit.rewards.builtin.code import packages_needed
from kit.scaffold.draft import Code, Draft
from kit.scaffold.source_head import SourceHead, most
from kit.support.errors import UsageError

_CODER = "Qwen/Qwen2.5-Coder-1.5B-Instruct"
_LIKE_THIS = "It must pass tests like this one:\n"
_QUERY = re.compile(r"\s*(?:```\w*\s*)?(?:select\b.{1,2000}?\bfrom\b|with\s+\w+.{0,200}?\bas\s*\()", re.I | re.S)
_SQLITE_SUFFIXES = (".sqlite", ".db", ".sqlite3")
_DATABASE = "--database FILE, --database FOLDER or --database COLUMN"


def code(sample: SourceHead) -> Draft:
    tests, option = _tests(sample)
    solution = sample.named("code", "solution", "canonical_solution", "completion")
    # In LeetCodeDataset, `prompt` is a preamble of imports.
    query = first_of(["query", "meta.query"], sample.rows) if "()." in str(sample.rows[0].get("entry_point")) else None
    columns = Columns(query if query and not sample.data.prompt else sample.required_prompt(tests, solution), None)
    suites_of_rows = [(row, cases) for row in sample.rows if (cases := suites.cases_of(row, option))]
    if not suites_of_rows:
        raise sample.refusal("No row has a test.", "--tests COLUMN")
    data = {"prompt": columns.prompt, "answer": False, "system": "Reply with one ```python block."}
    if not option and tests == "test_list" and most([row.get("test") for row in sample.rows], has_asserts):
        option = "test"  # MBPP+ keeps MBPP's few asserts beside its own many
    packages = sorted({name for row, _ in suites_of_rows for name in packages_needed(row, option)})
    options = [f"tests={literal(option)}"] if option else []
    options += [f"sandbox=Sandbox(packages={json.dumps(packages)})"] if packages else []
    rewards = f"[rewards.python_tests({', '.join(options)})]"
    draft = Draft("write Python that passes its tests", rewards, data, _CODER, reasons=True, warm_start=False)
    draft.reply = lambda row: str(cell(row, solution) or "")
    context, after = sample.context(columns, "starter_code"), ""
    if isinstance(suites_of_rows[0][1][0], tuple):
        data["system"] = "Reply with one ```python block: a program that reads standard input and prints its answer."
    elif sample.named("entry_point"):
        is_named = all(
            str(row.get("entry_point")).split(".")[-1] in str(cell(row, columns.prompt)) for row in sample.rows
        )
        after = "" if is_named else "Call the function {entry_point}."
    elif not all(_names_the_function(str(cell(row, columns.prompt)), cases) for row, cases in suites_of_rows):
        after = "" if sample.named("starter_code") in context else _one_test(draft, sample, tests)
        is_shown = after and option in (None, tests)
        if is_shown and most([cases for _, cases in suites_of_rows], lambda cases: str(cases).count("assert") < 2):
            draft.notes.append("Most rows have one test, which the prompt shows. Add more, or the model can copy it.")
    data["template"] = sample.template(columns, context, after)
    return draft


def _tests(sample: SourceHead) -> tuple[str | None, str | None]:
    """The tests' column, and the same again if the reward has to be told it."""
    if sample.tests:
        column = named(sample.tests, column_names(sample.rows), "--tests")
        return column, column
    if usual := next((name for name in suites.COLUMNS if any(row.get(name) for row in sample.rows)), None):
        return usual, None
    if {"inputs", "outputs"} <= sample.rows[0].keys():
        return "inputs", None
    if found := sample.the_one(has_asserts, "asserts", "--tests COLUMN"):
        return found, found
    raise sample.refusal("No column clearly holds tests: asserts, or inputs and outputs.", "--tests COLUMN")


def has_asserts(value: Any) -> bool:
    return bool(re.search(r"\bassert\b.*\(", str(value)))


def _names_the_function(prompt: str, cases: list[suites.Case]) -> bool:
    called = set(re.findall(r"(?<![\w.])(?<!def )(\w+)\(", str(cases[0]))) - vars(builtins).keys()
    return any(re.search(rf"\b{name}(?:\(|`)" if name.isalpha() else rf"\b{name}\b", prompt) for name in called)


def _one_test(draft: Draft, sample: SourceHead, tests: str | None) -> str:
    """The end of a template that shows a test, from which the model learns the function's name."""
    cells = sample.cells(tests)
    value = f"row[{literal(tests)}]"
    if all(isinstance(each, list) and all(isinstance(test, str) for test in each) for each in cells):
        if str(tests).isidentifier():
            return f"{_LIKE_THIS}{{{tests}[0]}}"
        first = f"{value}[0]"
    elif all(isinstance(each, str) and each.lstrip().startswith("[") for each in cells):
        draft.imports, first = ["import ast"], f"ast.literal_eval({value}.strip())[0]"
    elif all(isinstance(each, str) and "assert " in each for each in cells):
        draft.imports, first = ["import re"], f're.search("assert .*", {value})[0]'
    else:
        draft.notes.append("The prompts do not seem to name the function that the tests call. Name it in them.")
        return ""
    draft.definitions.append(
        f'def with_a_test(row):\n    return row | {{"one_test": {first}}} if row.get({literal(tests)}) else None'
    )
    draft.data["map"] = Code("with_a_test")
    return f"{_LIKE_THIS}{{one_test}}"


def sql(sample: SourceHead) -> Draft:
    schemas = sample.holding(_makes_tables)
    columns = sample.prompt_and_gold("SQL queries", is_a_query, *schemas)
    database = _database(sample, schemas)
    is_column = database in column_names(sample.rows)
    fill = is_column and any(_makes_tables(each) and not _inserts(each) for each in sample.cells(database))
    rewards = f"[rewards.sql(DATABASE{', fill=True' if fill else ''})]"
    draft = Draft("answer questions in SQL", rewards, columns._asdict(), _CODER, least_new_tokens=128)
    draft.definitions.append(f"DATABASE = {literal(database)}{'  # a column' if is_column else ''}")
    draft.data["system"] = system = "Reply with one SQLite query in a ```sql block."
    context = [name for name in sample.context(columns) if name not in schemas]
    if Path(database).is_file():
        draft.data["system"] = Code(literal(f"{system} The tables:\n") + " + rewards.sql_schema(DATABASE)")
    elif (
        is_column and database.isidentifier() and database in schemas and not any(map(_inserts, sample.cells(database)))
    ):
        context.insert(0, database)
    else:
        draft.data["map"] = Code('lambda row: row | {"sql_schema": rewards.sql_schema(DATABASE, row)}')
        context.insert(0, "sql_schema")
    draft.data["template"] = sample.template(columns, context)
    if set(schemas) - {database}:
        draft.data["context"] = []  # the tables are shown from the database, and not from those columns
    if fill:
        draft.notes.append("Tables with no rows get made-up ones, on which a wrong query can be right by chance.")
    return draft


def _database(sample: SourceHead, schemas: list[str]) -> str:
    """The database, as `rewards.sql` takes it."""
    given = sample.database
    if given is None:
        files = sample.holding(lambda value: isinstance(value, str) and value.endswith(_SQLITE_SUFFIXES))
        if len(found := files or schemas) == 1:
            return found[0]
        beside = Path(sample.data.source).parent / "database"  # as Spider is published
        if not found and (pattern := _file_for_each_row(sample, beside)):
            return pattern
        raise sample.refusal("The queries need a SQLite database to run on, and no column clearly is one.", _DATABASE)
    path = Path(given).expanduser()
    if path.is_dir():
        if pattern := _file_for_each_row(sample, path):
            return pattern
        problem = f"No column names the files in {path}, as NAME.sqlite or NAME/NAME.sqlite."
        raise sample.refusal(problem, "--database 'FOLDER/{COLUMN}.db'")
    if path.is_file() or "{" in given:
        return str(path) if re.search("[/.{]", given) else f"./{path}"
    if column := sample.named(given):
        return column
    raise UsageError(
        f"--database {given} is no file, folder or column. The columns: {json.dumps(list(sample.rows[0]))}."
    )


def _file_for_each_row(sample: SourceHead, folder: Path) -> str | None:
    present = {str(Path(file)) for pattern in ("*", "*/*") for file in folder.glob(pattern)}
    shapes = [f"{shape}{suffix}" for shape in ("@/@", "@") for suffix in _SQLITE_SUFFIXES] + ["@"]
    for column in filter(str.isidentifier, column_names(sample.rows)):
        for shape in shapes:
            names = [str(folder / shape.replace("@", str(value))) for value in sample.cells(column)]
            if most(names, lambda name: name in present and Path(name).is_file()):
                return str(folder / shape.replace("@", f"{{{column}}}"))
    return None


def is_a_query(value: Any) -> bool:
    return isinstance(value, str) and bool(_QUERY.match(value)) and not value.rstrip().endswith(("?", "."))


def _makes_tables(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"(?is)\s*(?:drop|pragma|begin|create|--).*?\btable\b.*\(", value))


def _inserts(value: Any) -> bool:
    return bool(re.search(r"(?i)\binsert\s", str(value)))
