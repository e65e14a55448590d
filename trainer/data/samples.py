"""The small data sets that let each shipped config run with no flags."""

from trainer.config.loading import shipped_folder

__all__ = ["sample_path"]


def sample_path(name: str) -> str:
    """Finds a built-in sample. A config that records this call is the same experiment wherever it is installed.

    Args:
        name: A file in `configs/samples`, such as `"reviews.csv"`.

    Returns:
        Its absolute path.
    """
    return str(shipped_folder() / "samples" / name)
