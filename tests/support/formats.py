"""Made-up chat templates, one for each kind of format that is learned from a template."""

import re

_FRAME = """
{%- if tools %}<|who|>tools {{ tools | tojson }}<|over|>{% endif %}
{%- for m in messages %}
{%- if m.role != 'assistant' %}<|who|>{{ m.role }}: {{ m.content }}<|over|>
{%- else %}<|who|>{% set thought, calls = m.reasoning, m.tool_calls or [] %}TURN<|over|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|who|>PROMPT{% endif %}"""
_LOOP = "{% for call in calls %}{% set name, given = call.function.name, call.function.arguments %}"
_VALUE = "{{ v if v is string else v | tojson }}"
_TAGS = """
{%- macro tagged(v) %}
{%- if v is mapping %}
{%- for k, w in v.items() %}<|t|><{{ k }}>{{ tagged(w) }}<|t|></{{ k }}>{% endfor %}
{%- elif v is sequence and v is not string %}{% for w in v %}{{ tagged({'item': w}) }}{% endfor %}
{%- else %}VALUE{% endif %}{% endmacro %}"""
_QUOTES = """
{%- macro quoted(v) %}
{%- if v is mapping %}{{ '{' }}{% for k, w in v.items() %}{{ k }}:{{ quoted(w) }}COMMA{% endfor %}}
{%- elif v is string %}<|q|>{{ v }}<|q|>
{%- elif v is sequence %}[{% for w in v %}{{ quoted(w) }}COMMA{% endfor %}]
{%- else %}VALUE{% endif %}{% endmacro %}"""


def _template(turn, prompt="me:", macros=""):
    text = macros + _FRAME.replace("TURN", turn).replace("PROMPT", prompt)
    parts = {
        "EACH": _LOOP,
        "END": "{% endfor %}",
        "VALUE": _VALUE,
        "COMMA": "{{ '' if loop.last else ',' }}",
        "TEXT": "{{ m.content or '' }}",
        "JSON": "{{ given | tojson }}",
    }
    return re.sub(rf"\b(?:{'|'.join(parts)})\b", lambda found: parts[found[0]], text)


TEMPLATES = {
    "addressed": _template(
        "me:{% if thought %} for=mind<|say|>{{ thought }}<|pause|><|who|>me:{% endif %}"
        "{% if m.content %} for=you<|say|>TEXT{{ '<|pause|><|who|>me:' if calls }}{% endif %}"
        "EACH for={{ name }}<|say|><|do|>JSON{{ '' if loop.last else '<|pause|><|who|>me:' }}END"
    ),
    "compound": _template(
        "<|open|>mind<|x|>{{ thought or '' }}<|close|>mind<|x|><|open|>reply<|x|>TEXT"
        '<|close|>reply<|x|>EACH<|open|>use name="{{ name }}" n="{{ loop.index }}"<|x|>'
        '{% for k, v in given.items() %}<|open|>arg key="{{ k }}"'
        " kind=\"{{ 'text' if v is string else 'data' }}\"<|x|>VALUE<|close|>arg<|x|>END"
        "<|close|>use<|x|>END",
        "<|open|>mind<|x|>",
    ),
    "plain words": _template("me:{% if thought %}Musing: {{ thought }}\nReply: {% endif %}TEXT"),
    "ids": _template("me:TEXT{{ '' }}EACH[USE]{{ name }}[KEY]{{ call.id }}[WITH]JSON{{ '' }}END"),
    "bare names": _template(
        "me:=>{% if m.content %}{{ 'chat\n' }}TEXT{{ '=>' if calls }}{% endif %}"
        "EACH{{ name }}{{ '\n' }}JSON{{ '' if loop.last else '=>' }}END",
        "me:=>",
    ),
    "python": _template(
        "me:TEXT{% if calls %}<|run|>[EACH{{ name }}({% for k, v in given.items() %}"
        "{{ k }}={{ v | pprint }}COMMA{{ '' }}END)COMMA{{ '' }}END]<|/run|>{% endif %}"
    ),
    "quote tokens": _template(
        "me:TEXT{{ '' }}EACH<|run|>{{ name }}{{ quoted(given) }}<|/run|>END", macros=_QUOTES
    ),
    "nested tags": _template(
        'me:TEXT{{ "" }}EACH<|t|><use name="{{ name }}">{{ tagged(given) }}<|t|></use>END',
        macros=_TAGS,
    ),
    "own message": _template(
        'me:TEXT{{ \'\' }}EACH<|over|>a call<|is|>{"name": "{{ name }}", "arguments": JSON}END'
    ),
    "drops tools": _template(
        "me:TEXT{% if calls %}<|calls_begin|>EACH<|call|>{{ name }}<|with|>JSON{{ '' }}END"
        "<|calls_end|>{% endif %}"
    ).replace("if tools", "if false"),
}
