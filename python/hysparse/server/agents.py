"""Commands that point coding agents at this server. Left alone, each would assume another context."""

import json
import shlex

from hysparse.server.json_text import Json

CODEX_CATALOG_PATH = "/codex-models.json"
_CODEX_MOST = 272_000  # what Codex allows a model that is not in its catalogue
_MODEL = "local"  # any name that the agents do not know
_INSTRUCTIONS = (
    "You are a coding agent in the user's workspace. Use the tools to read files, change them and run commands. "
    "Check your work, and end with a short account of what you changed."
)


def codex_catalog(context: int) -> Json:
    """An entry must bring its own instructions."""
    model = {"slug": _MODEL, "display_name": _MODEL, "base_instructions": _INSTRUCTIONS}
    model |= {"shell_type": "unified_exec", "visibility": "list"}
    needed = {"supported_reasoning_levels": [], "experimental_supported_tools": [], "priority": 0}
    needed |= {"supported_in_api": True, "support_verbosity": False, "input_modalities": ["text"]}
    limits = {"context_window": context, "max_context_window": context}
    return {"models": [{**model, **needed, **limits, "truncation_policy": {"mode": "bytes", "limit": 10_000}}]}


def commands(url: str, context: int, keyed: bool) -> dict[str, str]:
    """They name the variable HYSPARSE_API_KEY, and never a key itself."""
    output = min(32_000, context // 8)
    provider = f'name="hysparse", base_url="{url}/v1", wire_api="responses"' + keyed * ', env_key="HYSPARSE_API_KEY"'
    codex = f"codex -m {_MODEL} -c model_provider=hysparse -c {shlex.quote(f'model_providers.hysparse={{{provider}}}')}"
    if context <= _CODEX_MOST:
        codex += f" -c model_context_window={context}"
    else:
        catalog, header = "$HOME/.codex/hysparse.json", keyed * ' -H "x-api-key: $HYSPARSE_API_KEY"'
        fetch = f'curl -sSf --create-dirs{header} -o "{catalog}" {shlex.quote(url + CODEX_CATALOG_PATH)}'
        codex = f'{fetch} && {codex} -c "model_catalog_json={catalog}"'
    claude = (
        f"ANTHROPIC_BASE_URL={shlex.quote(url)} ANTHROPIC_AUTH_TOKEN={'$HYSPARSE_API_KEY' if keyed else 'none'} "
        f"ANTHROPIC_MODEL={_MODEL} CLAUDE_CODE_MAX_CONTEXT_TOKENS={context} CLAUDE_CODE_MAX_OUTPUT_TOKENS={output} "
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1 claude"
    )
    options = {"baseURL": f"{url}/v1"} | ({"apiKey": "{env:HYSPARSE_API_KEY}"} if keyed else {})
    models = {_MODEL: {"limit": {"context": context, "output": output}}}
    providers = {"hysparse": {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}}
    config = json.dumps({"model": f"hysparse/{_MODEL}", "provider": providers}, separators=(",", ":"))
    return {
        "Codex": codex,
        "Claude Code": claude,
        "OpenCode": f"OPENCODE_CONFIG_CONTENT={shlex.quote(config)} opencode",
    }
