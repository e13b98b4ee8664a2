"""Put a mark in place of each piece of a conversation, to see which pieces a chat template writes."""

from .turns import Messages

_CONTENT = {"system": "system turn", "user": "a user turn", "assistant": "an answer", "tool": "a tool's result"}
# Without one of these, the answers would be learnt for the wrong reason.
ESSENTIAL = {"a user turn", "an answer", "a tool's result", "tool calls"}


def mark(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """The marked conversation, and what each mark stands for."""
    marks: dict[str, str] = {}

    def sign(what: str) -> str:
        text = f"zq{len(marked)}x{len(marks)}qz"
        marks[text] = what
        return text

    marked: Messages = []
    for original in messages:
        turn = dict(original)
        role, content = turn["role"], turn["content"]
        thought, closed, said = content.rpartition("</think>") if role == "assistant" else ("", "", content)
        if content.strip():
            turn["content"] = sign(_CONTENT[role]) if said.strip() else ""
        if closed and thought.replace("<think>", "").strip():
            turn["content"] = f"<think>{sign('reasoning')}</think>{turn['content']}"
        if "reasoning_content" in turn:
            turn["reasoning_content"] = sign("reasoning")
        if "name" in turn and role != "tool":
            turn["name"] = sign("speaker's name")
        if "tool_calls" in turn:
            turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
            for call in turn["tool_calls"]:
                has_arguments = call["function"]["arguments"] not in ({}, "", "{}")
                piece = {"arguments": {"key": sign("tool calls")}} if has_arguments else {"name": sign("tool calls")}
                call["function"] = call["function"] | piece
        marked.append(turn)
    return marked, marks
