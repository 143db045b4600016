# An evaluation stage with the settings of Tables 2 and 5. Each built-in benchmark defaults to the
# paper's system prompt, temperature, top-p and number of samples.
command: evaluate
benchmarks: {aime24: {}, aime25: {}, amc: {}, math500: {}, olympiadbench: {}, gpqa: {}}
max_new_tokens: 10240
