"""Make neural networks obey logical rules.

Names load on first use, so that compiling a constraint does not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
