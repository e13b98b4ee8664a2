"""Bring tools and tool calls to the form that chat templates take, which is OpenAI's."""

import json
from typing import Any

from .cells import as_list, parsed, without_nulls
from .report import DataError, Dropped

_ARGUMENTS = ("arguments", "parameters", "args", "input")


def read_tools(value: Any, column: str, from_arrow: bool) -> list[dict[str, Any]] | None:
    tools = []
    for tool in map(parsed, as_list(value, column)):
        if not isinstance(tool, dict):
            raise DataError(f"{column!r} holds {tool!r:.60}, not a tool. Write each tool as a JSON schema.")
        # Only a value may be null in a schema. Other nulls come from Arrow, perhaps by way of an export.
        tool = without_nulls(tool, keep=() if from_arrow and not isinstance(value, str) else ("default", "const"))
        if "name" in tool and "function" not in tool:
            function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": function}
        if isinstance(tool.get("function"), dict) and "parameters" in tool["function"]:
            tool["function"]["parameters"] = parsed(tool["function"]["parameters"])
        tools.append(tool)
    return tools or None


def read_calls(value: Any, column: str, from_arrow: bool, notes: set[str]) -> list[dict[str, Any]]:
    calls = []
    for call in map(parsed, as_list(value, column)):
        function = parsed(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DataError(
                f'{column!r} holds {call!r:.60}, not a tool call. Write it as {{"name": ..., "arguments": ...}}.'
            )
        arguments: Any = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), {})
        if (filled := without_nulls(arguments)) != arguments:
            if from_arrow and not isinstance(value, str):
                notes.add("rows whose tool calls lost their null arguments, as Arrow adds such keys")
                arguments = filled
            else:
                notes.add("rows whose tool calls keep null arguments (an export from Arrow may have added them)")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append({**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def arguments_object(arguments: Any) -> dict[str, Any]:
    try:
        # Some exports escape the JSON twice.
        while isinstance(arguments, str):
            arguments = json.loads(arguments.strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        arguments = parsed(arguments)
    if not isinstance(arguments, dict):
        raise Dropped("a tool call's arguments are not a JSON object")
    return arguments
