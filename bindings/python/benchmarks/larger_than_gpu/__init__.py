"""Times models that do not fit in GPU memory, beside the same models resident and other offloaders.

pip install transformers diffusers accelerate psutil   # and vllm==0.24.0, for its rows
python -m larger_than_gpu                              # every row
python -m larger_than_gpu prefill --ratios 2 --profile
"""
