"""Small chat templates that write calls and reasoning as each family's does, and refuse what it refuses."""

_TOOLS = "{% if tools %}<|user|>{{ tools | tojson }}<|end|>{% endif %}"
_ALTERNATING = """
{%- set turn = namespace(user=true) %}
{%- for m in messages if m.role != 'tool' and not m.tool_calls and not (m.role == 'system' and m == messages[0]) %}
  {%- if (m.role == 'user') != turn.user %}{{ raise_exception('roles must alternate') }}{% endif %}
  {%- set turn.user = not turn.user %}
{%- endfor %}"""
_GEMMA_VALUE = """
{%- macro value(v) %}
  {%- if v is string %}<|"|>{{ v }}<|"|>
  {%- elif v is mapping %}{{ '{' }}
    {%- for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}
  {%- elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]
  {%- else %}{{ v if v is none else v | tojson }}{% endif %}
{%- endmacro %}"""


def _template(calls, before="", thought="", generation=""):
    return (
        before
        + _TOOLS
        + "{% for m in messages %}{{ '<|assistant|>' if m.role == 'assistant' else '<|user|>' ~ m.role ~ ': ' }}"
        + ("{% if m.reasoning_content %}" + thought.replace("...", "{{ m.reasoning_content }}") + "{% endif %}")
        + "{{ m.content }}{% if m.tool_calls %}"
        + calls
        + "{% endif %}<|end|>{% endfor %}<|assistant|>"
        + generation
    )


def _each(call):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}"


def _xml(value):
    parameters = "{% for k, v in f.arguments | items %}<parameter={{ k }}>" + value + "</parameter>\n{% endfor %}"
    return _each("<tool_call>\n<function={{ f.name }}>\n" + parameters + "</function>\n</tool_call>")


_NINE = "{{ raise_exception('ids have nine characters') if c.id | length != 9 }}"

TEMPLATES = {
    "hermes": _template(
        _each("<tool_call>\n{{ f | tojson }}\n</tool_call>"),
        thought="<think>\n...\n</think>\n\n",
        generation="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif forced %}<think>\n{% endif %}",
    ),
    "qwen-coder": _template(_xml("\n{{ v }}\n")),
    "mimo": _template(_xml("{{ v if v is string else v | tojson }}"), thought="<think>...</think>"),
    "llama": _template(
        "{{ raise_exception('one call at once') if m.tool_calls | length > 1 }}"
        + _each("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}")
    ),
    "mistral-list": _template(
        _each(_NINE) + "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}", _ALTERNATING
    ),
    "mistral": _template(
        _each(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
        _ALTERNATING,
        thought="[THINK]...[/THINK]",
    ),
    "gemma": _template(
        _each("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>"),
        _GEMMA_VALUE,
        thought="<|channel>thought\n...\n<channel|>",
    ),
}

HARMONY = """<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}<|end|>
{%- if messages[0].role == 'system' or tools %}<|start|>developer<|message|>
  {{- messages[0].content if messages[0].role == 'system' }}{{ tools | tojson }}<|end|>{% endif %}
{%- set last = namespace(call=none) %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {{- raise_exception('one or the other') if m.content and m.thinking }}
    {%- set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
    {%- if (m.content or m.thinking) and not later -%}
      <|start|>assistant<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|>{% endif %}
    {%- set last.call = m.tool_calls[0].function -%}
    <|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>
    {{- last.call.arguments | tojson }}<|call|>
  {%- elif m.role == 'assistant' %}{% set last.call = none -%}
    <|start|>assistant<|channel|>final<|message|>{{ m.content }}
    {{- '<|return|>' if loop.last and not add_generation_prompt else '<|end|>' }}
  {%- elif m.role == 'tool' %}{{ raise_exception('no call') if not last.call -}}
    <|start|>functions.{{ last.call.name }} to=assistant<|channel|>commentary<|message|>{{ m.content | tojson }}<|end|>
  {%- elif m.role == 'user' %}<|start|>user<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""

MARKERS = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>"),
    *("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]", "[THINK]", "[/THINK]"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"),
]
