"""What a JSON schema says, through its references."""

import pytest

from tprank.protocol.schemas import properties_of, referent

PERSON = {"properties": {"name": {"type": "string"}}}
ROOT = {"$defs": {"a/b c": PERSON, "either": {"anyOf": [{"$ref": "#/$defs/either"}, PERSON]}}}


@pytest.mark.parametrize("pointer", ["#/$defs/a~1b%20c", "#/$defs/either/anyOf/1", "#/$defs/either"])
def test_properties_are_found_behind_escaped_nested_and_circular_references(pointer):
    assert list(properties_of({"$ref": pointer}, ROOT, set())) == [("name", {"type": "string"})]


@pytest.mark.parametrize("pointer", ["#/$defs/absent", "#/$defs/either/anyOf/x", "other.json#/$defs/either"])
def test_a_reference_to_nothing_in_the_document_has_no_referent(pointer):
    assert referent(pointer, ROOT) is None
