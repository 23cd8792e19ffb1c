"""Two turns with a tool through each of the official clients. It runs in vLLM's environment."""

import sys

import anthropic
import openai

url, text = sys.argv[1:]
tool, schema = {"name": "ls", "description": "Lists files."}, {"type": "object", "properties": {}}

with anthropic.Anthropic(base_url=url, api_key="k") as client:
    call = {"type": "tool_use", "id": "t1", "name": "ls", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "t1", "content": "a.txt"}
    said = [
        {"role": "user", "content": text},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    common = {"model": "tested", "max_tokens": 4, "system": "Be brief."}
    common["tools"] = [tool | {"input_schema": schema}]
    client.messages.create(messages=said[:1], **common)
    list(client.messages.create(messages=said, stream=True, **common))

with openai.OpenAI(base_url=f"{url}/v1", api_key="k") as client:
    common = {"model": "tested", "max_output_tokens": 16}
    common["tools"] = [tool | {"type": "function", "parameters": schema}]
    first = client.responses.create(input=f"Read this. {text}", **common).id
    list(client.responses.create(input="Why?", previous_response_id=first, stream=True, **common))
