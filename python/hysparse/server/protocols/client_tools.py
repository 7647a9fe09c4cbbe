"""Tools that a client runs, but whose definitions OpenAI or Anthropic keep. Any other model needs them spelled out."""

from hysparse.server.conversation import Tool
from hysparse.server.errors import ApiError
from hysparse.server.json_text import Json

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_TEXTS, _LINES = {"type": "array", "items": _TEXT}, {"type": "array", "items": _NUMBER}


def _object(required: list[str], **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _one_of(*choices: str) -> Json:
    return {"type": "string", "enum": [*choices]}


# The model sees a custom tool as a function with its free text as the one parameter.
FREE_TEXT = _object(["input"], input=_TEXT)

# Their calls become typed items, which clients insist on, so these are strict.
OPENAI_TOOLS = {
    tool.name: tool
    for tool in (
        Tool(
            "shell",
            "Runs shell commands, one after another.",
            _object(["commands"], commands=_TEXTS, timeout_ms=_NUMBER),
            True,
        ),
        Tool(
            "local_shell",
            'Runs a program. `command` is its name and arguments, such as ["bash", "-c", "ls"].',
            _object(["command"], command=_TEXTS, working_directory=_TEXT, timeout_ms=_NUMBER),
            True,
        ),
        Tool(
            "apply_patch",
            "Creates, changes or deletes one file. For a new file, `diff` has each line after a +. For a change, it "
            "has hunks that begin with a line @@, then lines that stay after a space, go after a -, or come after a +.",
            _object(
                ["type", "path"], type=_one_of("create_file", "update_file", "delete_file"), path=_TEXT, diff=_TEXT
            ),
            True,
        ),
    )
}

_EDITS = (
    "`view` shows a file or folder, or the lines in `view_range`. `create` writes `file_text`. `str_replace` replaces "
    "`old_str`, which must occur once, with `new_str`. `insert` adds `{inserted}` after line `insert_line`."
)
_EDIT_PARAMETERS: Json = {"path": _TEXT, "view_range": _LINES, "file_text": _TEXT, "old_str": _TEXT, "new_str": _TEXT}


def anthropic_tool(kind: str, name: str) -> Tool | None:
    """None for a tool that Anthropic itself would run."""
    family, _, version = kind.rpartition("_")
    properties: Json
    commands = ["view", "create", "str_replace", "insert"]
    if family == "bash":
        about = "Runs `command` in a lasting bash session. `restart` starts a new session."
        return Tool(name, about, _object([], command=_TEXT, restart={"type": "boolean"}))
    if family == "text_editor":
        inserted = "insert_text" if version >= "20250728" else "new_str"
        commands += ["undo_edit"] if version < "20250429" else []
        properties = {"command": _one_of(*commands), **_EDIT_PARAMETERS, "insert_line": _NUMBER, inserted: _TEXT}
        return Tool(name, _EDITS.format(inserted=inserted), _object(["command", "path"], **properties))
    if family == "memory":
        about = (
            f"Keeps notes in files under /memories. {_EDITS.format(inserted='insert_text')} `delete` removes `path`."
        )
        properties = {"command": _one_of(*commands, "delete", "rename"), **_EDIT_PARAMETERS, "insert_line": _NUMBER}
        properties |= dict.fromkeys(["insert_text", "old_path", "new_path"], _TEXT)
        return Tool(name, f"{about} `rename` moves `old_path` to `new_path`.", _object(["command"], **properties))
    if family.startswith(("computer", "browser", "memory")):
        raise ApiError(f"the tool {kind} is not supported")
    return None
