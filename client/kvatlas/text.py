"""From a request's body to the token ids that its engine will see: docs/guides/text.md."""

from kvatlas_routing.tokenize.asking import Ask
from kvatlas_routing.tokenize.prompt import Prompt
from kvatlas_routing.tokenize.reader import PromptReader
from kvatlas_routing.tokenize.tokenizer import Tokenizer

__all__ = ["Ask", "Prompt", "PromptReader", "Tokenizer"]
