# The base recipe of Tables 6 and 7. The paper names no data for them, so we chose both data sets.
base: inputs.yaml
inputs:
  student: Qwen/Qwen2.5-3B
  data: {path: HuggingFaceH4/ultrachat_200k, split: "train_sft[:50000]"}  # about 2,000 steps
  preferences: {path: HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
