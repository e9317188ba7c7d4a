"""This runs a tool loop through Anthropic's and OpenAI's clients, at the address that it is given."""

import json
import sys

import anthropic
import openai

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
RESULT = "It is raining, at 7 degrees."


def through_anthropic(client, streams):
    def create(messages, **fields):
        tools = [{"name": "weather", "input_schema": SCHEMA, "strict": True}]
        fields |= {"model": "m", "messages": messages, "tools": tools, "extra_body": {"temperature": 0}}
        if not streams:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    first = create([QUESTION], max_tokens=80, tool_choice={"type": "tool", "name": "weather"})
    call = first.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [
        QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    usage = create(history, max_tokens=8).usage
    assert first.stop_reason == "tool_use"
    return call.name, call.input, usage.cache_read_input_tokens, usage.input_tokens, usage.output_tokens


def through_responses(client, streams):
    def create(**fields):
        tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
        fields |= {"model": "m", "tools": tools, "temperature": 0}
        if not streams:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as stream:
            return list(stream)[-1].response

    first = create(
        input=[QUESTION], max_output_tokens=80, tool_choice={"type": "function", "name": "weather"}
    )
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    history = {"input": [QUESTION, *first.output, result]}
    by_id = {"input": [result], "previous_response_id": first.id}
    usage = create(max_output_tokens=8, **by_id if streams else history).usage
    cached = usage.input_tokens_details.cached_tokens
    assert first.status == "completed"
    return call.name, json.loads(call.arguments), cached, usage.input_tokens - cached, usage.output_tokens


if __name__ == "__main__":
    url, options = sys.argv[1], {"api_key": "sesame", "max_retries": 0}
    clients = anthropic.Anthropic(base_url=url, **options), openai.OpenAI(base_url=f"{url}/v1", **options)
    loops = zip((through_anthropic, through_responses), clients, strict=True)
    print(json.dumps([loop(client, streams) for loop, client in loops for streams in (False, True)]))
