"""Between a conversation and a model's own text: the prompt, the grammar, and the parser of the answer."""
