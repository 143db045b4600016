# A stage that generates a teacher's completions, with the paper's sampling settings for evaluation.
command: generate
prompts: !input prompts
columns: {prompt: instruction}
system_prompt: You are a helpful assistant.
max_new_tokens: 4096
temperature: 0.7
top_p: 0.95
