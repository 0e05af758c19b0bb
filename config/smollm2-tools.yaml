# SmolLM2-1.7B can call tools, but its chat template leaves them out. This template shows them
# as the model's card does.
models:
  smollm2:
    source: HuggingFaceTB/SmolLM2-1.7B-Instruct
    defaults: {max_tokens: 256}
    profile:
      tool_call: {open: "<tool_call>", close: "</tool_call>"}
      chat_template: |-
        {%- set system = messages[0].content if messages[0].role == 'system' else '' %}
        {{- '<|im_start|>system\n' }}
        {%- if tools -%}
        You are an expert in composing functions. You are given a question and a set of possible functions.
        Based on the question, you will need to make one or more function/tool calls to achieve the purpose.
        If none of the functions can be used, point it out and refuse to answer.
        If the given question lacks the parameters required by the function, also point it out.

        You have access to the following tools:
        <tools>{{ tools | tojson }}</tools>

        The output MUST strictly adhere to the following format, and NO other text MUST be included.
        The example format is as follows. Please make sure the parameter type is correct. If no function call is needed, please make the tool calls an empty list '[]'.
        <tool_call>[
        {"name": "func_name1", "arguments": {"argument1": "value1", "argument2": "value2"}},
        ... (more tool calls as required)
        ]</tool_call>{{ '\n\n' + system if system }}
        {%- else %}
        {{- system or 'You are a helpful AI assistant named SmolLM, trained by Hugging Face' }}
        {%- endif %}
        {{- '<|im_end|>\n' }}
        {%- for message in messages[1 if system else 0:] %}
        {%- if message.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>' + message.content + '</tool_response>\nNow answer my question in plain words.' }}
        {%- else %}
        {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
        {%- endif %}
        {%- if message.tool_calls %}<tool_call>[
        {%- for call in message.tool_calls %}
        {{- {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}{{ ', ' if not loop.last }}
        {%- endfor %}]</tool_call>
        {%- endif %}
        {{- '<|im_end|>\n' }}
        {%- endfor %}
        {{- '<|im_start|>assistant\n' if add_generation_prompt }}
