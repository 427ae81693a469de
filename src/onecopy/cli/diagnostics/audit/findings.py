"""Which attributes of a dataset its ranks and workers will copy."""

from onecopy.cli.diagnostics.audit.fixes import Fixes
from onecopy.cli.diagnostics.audit.report import Finding, Report
from onecopy.sharing.survey.places import survey
from onecopy.stored_names import public


@public
def audit(dataset: object) -> Report:
    """Report the attributes that will be copied per rank and per worker, with their sizes and a fix.

    It looks through `Subset`, `ConcatDataset` and nested objects. Sizes come from a sample of each
    attribute's rows. No sample is loaded, and no property is read.

    Args:
        dataset: Any dataset, or any other object that ranks build and workers read.

    Example:
        >>> [finding.fix for finding in onecopy.audit(train).findings]
        ['self.rows = onecopy.share(self.rows)  # in Photos.__init__']
    """
    fixes = Fixes()
    findings = [
        Finding(
            attribute=holding.place.path or "self",
            description=holding.description,
            rank_bytes=holding.rank_bytes,
            fork_bytes=holding.fork_bytes,
            spawn_bytes=holding.spawn_bytes,
            fix=fixes.of(holding),
        )
        for holding in survey(dataset)
    ]
    return Report(type(dataset).__name__, findings)
