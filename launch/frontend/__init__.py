"""The front end is what the command line, the server and the Python API share.

A request takes these forms, in this order:

1. `GenerationOptions` (options.py) say what the user asked for, besides the prompt.
2. The `Processor` (processor.py) applies the chat template, tokenizes and compiles any grammar. It returns a
   `PreparedRequest`, which holds the engine's `Request`.
3. A `Generation` (generation.py) submits that, and turns the tokens that come back into text and tool calls.

At start-up, planning.py makes the plan and startup.py runs it.
"""
