"""Reading a chat template, and rendering it as transformers does."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kit.support.errors import UsageError, one_line
from kit.support.text import shorten

TEMPLATE_LIMIT = 500_000  # characters


class BadTemplate(UsageError):
    """A chat template cannot be read, compiled or rendered."""


def template_text(given: str | Path | None) -> str | None:
    """The text of `model.chat_template`. A string with no Jinja in it can only be a file's name."""
    if given is None:
        return None
    is_text = isinstance(given, str) and ("{{" in given or "{%" in given)
    text = str(given) if is_text else _read(given)
    if len(text) > TEMPLATE_LIMIT:
        raise BadTemplate(f"model.chat_template is over the limit of {TEMPLATE_LIMIT:,} characters. Shorten it.")
    return text


def _read(name: str | Path) -> str:
    try:
        with Path(name).expanduser().open(encoding="utf-8-sig") as file:
            return file.read(TEMPLATE_LIMIT + 1)
    except UnicodeError:
        raise BadTemplate(f"model.chat_template names {name}, which is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise BadTemplate(
            f"model.chat_template, {shorten(str(name), 200)!r}, holds no Jinja and cannot be read as a file "
            f"({error.strerror}). Give a template's text, or its path from {Path.cwd()}."
        ) from None


def render(template: str, variables: dict[str, Any]) -> str:
    """Render a template. Whatever goes wrong inside it is a TemplateError."""
    try:
        return _compile(template).render(variables)
    except TemplateError:
        raise
    except Exception as error:
        raise TemplateError(one_line(error)) from error


@functools.cache
def _compile(template: str) -> Template:
    """Compile a chat template, with the settings and helpers that transformers gives one."""

    def refuse(message: str) -> NoReturn:
        raise TemplateError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals["raise_exception"] = refuse
    # {% generation %} only marks the assistant's tokens.
    template = re.sub(r"({%[-+]?\s*)generation(\s*[-+]?%})", r"\1if true\2", template)
    return sandbox.from_string(re.sub(r"({%[-+]?\s*)endgeneration(\s*[-+]?%})", r"\1endif\2", template))
