"""Multi-stage pipelines, in which one stage's model or data is the input of a later one."""
