"""What transformers calls a checkpoint's tensors, and how it converts them as it loads."""

from typing import Any

from transformers import conversion_mapping, core_model_loading

from turnout import _core


class Names:
    def __init__(self, checkpoint: _core.Checkpoint, model: Any) -> None:
        self._checkpoint, self._base = checkpoint, f"{model.base_model_prefix}."
        self._is_multimodal = model.config.get_text_config(decoder=True) is not model.config
        self._known = {*dict(model.named_modules()), *model.state_dict()}
        rules = conversion_mapping.get_model_conversion_mapping(model)
        self._renamings, self._converters = _by_kind(rules)
        # A multimodal model's own rules say how it stores its language model.
        rules_of: Any = conversion_mapping.get_checkpoint_conversion_mapping
        self._outer = _by_kind(rules_of(_core.family_of(checkpoint)) or [])

    def key(self, stored: str) -> str | None:
        """The name under which transformers gets a tensor, unless the model leaves its part out."""
        if self._is_multimodal:
            return stored
        return _core.name_in_language_model(self._checkpoint, stored)

    def module(self, stored: str) -> str | None:
        """The name in the model of a stored module."""
        if (key := self.key(stored)) is None:
            return None
        renamed = _rename(f"{key}.weight", self._renamings, [])[0]
        return self._in_model(renamed.removesuffix(".weight"), key)

    def target(self, stored: str) -> str | None:
        """The name in the model of the tensor that a stored one goes into."""
        if (key := self.key(stored)) is None:
            return None
        return self._in_model(_rename(key, self._renamings, self._converters)[0], key)

    def conversion(self, stored: str) -> tuple[list[Any], int]:
        """The operations on a stored tensor, and its place among their inputs."""
        name = self.key(stored) or stored
        for key, rules in ((name, (self._renamings, self._converters)), (stored, self._outer)):
            if (pattern := _rename(key, *rules)[1]) is not None:
                rule = next(rule for rule in rules[1] if pattern in rule.source_patterns)
                return rule.operations, rule.source_patterns.index(pattern)
        return [], 0

    def _in_model(self, *names: str) -> str:
        # The prefix is there only with a head, which the checkpoint or the model may lack.
        choices = (
            n for one in names for n in (one, self._base + one, one.removeprefix(self._base))
        )
        return next((choice for choice in choices if choice in self._known), names[0])


def _by_kind(rules: list[Any]) -> tuple[list[Any], list[Any]]:
    converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
    return [rule for rule in rules if rule not in converters], converters


def _rename(key: str, renamings: list[Any], converters: list[Any]) -> tuple[str, str | None]:
    return core_model_loading.rename_source_key(key, renamings, converters)
