"""Convert an estimator's metadata requests to a form that skops can serialize."""

from typing import Any

from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object

# The class of the request for one method has no public name.
REQUEST_TYPES = MetadataRequest, type(MetadataRequest(owner="").fit)


def detach_metadata_requests(attributes: dict[str, Any], owner: object) -> dict[str, Any]:
    """Return ``attributes``, with each request's reference to ``owner`` replaced by its class name.

    ``set_fit_request`` stores a request that refers back to its estimator, and skops recurses
    without end on that cycle. scikit-learn needs the owner only for its error messages.
    """

    def detach_request(request: MetadataRequest) -> MetadataRequest:
        request = get_routing_for_object(request)  # A copy.
        for item in (request, *vars(request).values()):
            if isinstance(item, REQUEST_TYPES):
                item.owner = type(owner).__name__
        return request

    return {
        name: detach_request(value) if isinstance(value, MetadataRequest) else value
        for name, value in attributes.items()
    }
