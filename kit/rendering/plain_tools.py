"""The tool format for a model whose chat template has none that can be parsed. It is Hermes's, in plain text."""

import json

from kit.core.episodes import Message
from kit.rendering.tags import blocks, without_thinking

OPENING = "<tool_call>"
# It goes in front of the model's own template, which then sees only system, user and assistant turns of text.
# Being Jinja, it travels with an export.
_PRELUDE = r"""
{%- set plain = namespace(turns=[], guide='', follows_result=false) -%}
{%- if tools -%}
  {%- set plain.guide = 'You can call these tools:\n' + tools | map(attribute='function') | map('tojson') | join('\n')
    + '\n\nTo call one, write:\n<tool_call>\n{"name": "its name", "arguments": {"an argument": "its value"}}\n'
    + '</tool_call>\nIts result comes back in <tool_response> tags.' -%}
  {%- if HAS_SYSTEM_ROLE and messages[0]['role'] != 'system' -%}
    {%- set plain.turns = [{'role': 'system', 'content': plain.guide}] -%}
    {%- set plain.guide = '' -%}
  {%- endif -%}
{%- endif -%}
{%- for turn in messages -%}
  {%- set said = namespace(role=turn['role'], content=turn['content'] or '') -%}
  {%- for call in turn['tool_calls'] or [] -%}
    {%- set function = call['function'] or call -%}
    {%- set said.content = (said.content + '\n' if said.content else '') + '<tool_call>\n'
      + {'name': function['name'], 'arguments': function['arguments']} | tojson + '\n</tool_call>' -%}
  {%- endfor -%}
  {%- if said.role == 'tool' -%}
    {%- set said.role = 'user' -%}
    {%- set said.content = '<tool_response>\n' + said.content + '\n</tool_response>' -%}
    {%- if plain.follows_result -%}
      {%- set said.content = plain.turns[-1]['content'] + '\n' + said.content -%}
      {%- set plain.turns = plain.turns[:-1] -%}
    {%- endif -%}
  {%- endif -%}
  {%- if plain.guide and said.content is not string -%}
    {%- set said.content = [{'type': 'text', 'text': plain.guide + '\n\n'}] + said.content -%}
  {%- elif plain.guide and said.role == 'system' -%}
    {%- set said.content = said.content + '\n\n' + plain.guide -%}
  {%- elif plain.guide -%}
    {%- set said.content = plain.guide + '\n\n' + said.content -%}
  {%- endif -%}
  {%- set plain.guide = '' -%}
  {%- set plain.follows_result = turn['role'] == 'tool' -%}
  {%- set plain.turns = plain.turns + [{'role': said.role, 'content': said.content}] -%}
{%- endfor -%}
{%- set messages = plain.turns -%}
{%- set tools = none -%}
{{- '' }}"""


def with_prelude(template: str, has_system_role: bool) -> str:
    if "namespace(turns=[], guide=''" in template:  # an export, trained again
        return template
    return _PRELUDE.lstrip().replace("HAS_SYSTEM_ROLE", str(has_system_role).lower()) + template


def parse(text: str) -> Message | str:
    """Parse a turn's Hermes-style calls: its message, or else what is wrong with them."""
    visible = without_thinking(text)
    found = list(blocks(visible, "tool_call"))
    if len(found) != visible.count(OPENING):
        return f"a {OPENING} is not closed"
    calls, content = [], text
    for block in found:
        try:
            call = json.loads(block.content, strict=False)  # models put line ends in their strings
        except (ValueError, RecursionError) as error:
            return f"it is not JSON: {error}"
        calls.append({"type": "function", "function": call})
        content = content.replace(visible[block.start : block.end], "")
    return {"role": "assistant", "content": content.strip(), "tool_calls": calls}
