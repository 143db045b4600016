# A stage that generates completions for AlpacaEval and Arena-Hard. Score them with those tools.
command: evaluate
benchmarks: {alpaca_eval: {}, arena_hard: {}}
max_new_tokens: 4096
