"""How models write tool calls and reasoning: each syntax's parser, beside its grammar."""
