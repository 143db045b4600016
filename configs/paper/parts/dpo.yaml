# A DPO stage with the settings of Tables 6 and 7.
command: train
objective: {name: dpo, beta: 0.01}
data: {train: !input preferences, system_prompt: You are a helpful assistant., max_length: 4096}
train: {epochs: 1, batch_size: 64}
optimizer: {learning_rate: 5e-7}
