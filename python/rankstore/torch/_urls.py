from rankstore._native import Url

PREFIX = "rankstore+"


def from_pytorch(text: str) -> Url:
    """Undoes what PyTorch adds to a URL or lets pass, and `Url` would refuse."""
    location, _, query = text.strip().partition("?")
    if location.lower().startswith(PREFIX):
        location = location[len(PREFIX) :]
    # PyTorch drops the slashes of a URL that has no host.
    if location.endswith(":") and "/" not in location:
        location += "//"
    # Of an option that is given twice, PyTorch takes the last value.
    options = {option.partition("=")[0].lower(): option for option in query.split("&")}
    return Url(f"{location}?{'&'.join(options.values())}")


def without_pytorch_options(url: Url) -> Url:
    """`use_libuv` chooses between PyTorch's own servers, and no backend knows `multi_tenant`."""
    return url.with_options(use_libuv=None, multi_tenant=None)
