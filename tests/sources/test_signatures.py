"""The arguments that a class hands on to its base are known by name."""

from torchferry.sources import signatures


class Base:
    def __init__(self, width, depth=2):
        self.size = width * depth


class Decorated(Base):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class WithOptions(Base):
    def __init__(self, name, **_options):
        super().__init__(len(name))


def test_only_a_class_without_arguments_of_its_own_inherits_names():
    assert signatures.inherited_names(Decorated) == {"width", "depth"}
    assert signatures.inherited_names(WithOptions) == set()
