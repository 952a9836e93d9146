"""kvatlas and NVIDIA Dynamo, side by side."""
