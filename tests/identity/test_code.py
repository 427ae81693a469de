import functools

from onecopy.identity.code import reached_code

TEMPLATE = """
def helper(x): return x + {helper}
class Base:
    def load(self, i): return i + {base}
class Rows(Base):
    def __getitem__(self, i): return [self.load(j) + self.scale for j in (i,)]
    def load(self, i): return helper(super().load(i)) + {load}
    @property
    def scale(self): return {scale}
    def report(self): return {report}
"""
PLACES = dict.fromkeys(["helper", "base", "load", "scale", "report"], 1)


def digest(**edits):
    scope = {"__name__": "notebook"}
    exec(TEMPLATE.format(**PLACES | edits), scope)
    return reached_code(scope["Rows"], "__getitem__").digest()


def test_the_digest_follows_what_a_method_calls_and_nothing_else():
    assert [place for place in PLACES if digest(**{place: 2}) == digest()] == ["report"]


def logged(method):
    @functools.wraps(method)
    def wrapper(*args):
        return method(*args)

    return wrapper


class Reader:
    def load(self, image):
        self.last = image.width
        return [self.resize(x) for x in self.paths], (lambda: self.config.mode)()

    @logged
    def resize(self, x):
        return x * self.size

    def by_name(self, name):
        return getattr(self, name)


class Child(Reader):
    def load(self, image):
        return super().load(image), self.extra


def test_attributes_of_self_are_told_from_those_of_other_objects():
    reached = reached_code(Child, "load")
    assert reached.reads == {("resize",), ("paths",), ("size",), ("config", "mode"), ("extra",)}
    assert (reached.writes, reached.passes_self) == ({"last"}, False)


def test_code_that_hands_self_on_may_read_anything():
    assert reached_code(Reader, "by_name").passes_self
