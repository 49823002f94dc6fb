"""A widget that leaves its last picture in the notebook.

A widget dies with its kernel, and JupyterLab then shows an error in its place, even if the output
also has an image. So the picture is an output of its own, after the widget's. Its style hides it
while the widget is alive, and hides the widget's error when it is not.
"""

from typing import Any

import ipywidgets
from IPython.display import display

from lab.results.display import Shown

_STYLE = """<style>
.jp-OutputArea-child:has(+ .jp-OutputArea-child .lab-still):not(:has(.lab-dashboard)),
.jp-OutputArea-child:has(.lab-timeline) + .jp-OutputArea-child:has(.lab-still),
body:has(.lab-live-ID .lab-timeline) .lab-still-ID { display: none !important; }
.lab-still .lab-error { white-space: pre-wrap; border-left: 3px solid #d32f2f; padding-left: 8px; }
</style>"""
_CAPTION = "This is a picture of an interactive view. Run its cell in JupyterLab to use the view."


class Pictured(ipywidgets.VBox):  # type: ignore[misc]
    def __init__(self, children: list[Any]) -> None:
        super().__init__(children)
        self._stills: list[Any] = []  # IPython's handles on the outputs with its picture
        self.add_class("lab-dashboard").add_class(f"lab-live-{self.model_id}")

    def still(self) -> list[Shown | str]:
        """What its picture is made of: results, and HTML between them."""
        raise NotImplementedError

    def update_stills(self) -> None:
        if self._stills:
            bundle, metadata = self._still_bundle()
            for handle in self._stills:
                handle.update(bundle, raw=True, metadata=metadata)

    def _ipython_display_(self, **kwargs: Any) -> None:
        display(super()._repr_mimebundle_() | {"text/plain": "<an interactive view>"}, raw=True)
        bundle, metadata = self._still_bundle()
        if handle := display(bundle, raw=True, metadata=metadata, display_id=True):
            self._stills.append(handle)

    def _repr_mimebundle_(self, **kwargs: Any) -> Any:
        """The widget and its picture in one bundle, for a host that takes only one output."""
        bundle, metadata = self._still_bundle()
        return super()._repr_mimebundle_(**kwargs) | bundle, metadata

    def _still_bundle(self) -> tuple[dict[str, str], dict[str, Any]]:
        bundle, metadata, html = {"text/plain": _CAPTION}, dict[str, Any](), []
        for part in self.still():
            if isinstance(part, str):
                html.append(part)
                continue
            own, sizes = part._repr_mimebundle_()
            html.append(own["text/html"])
            if not metadata:
                bundle, metadata = own | {"text/plain": repr(part)}, sizes
        style, body = _STYLE.replace("ID", self.model_id), "".join(html)
        classes = f"lab-still lab-still-{self.model_id} tex2jax_ignore mathjax_ignore"
        caption = f"<p><small>{_CAPTION}</small></p>"
        return bundle | {
            "text/html": f'<div class="{classes}">{style}{body}{caption}</div>'
        }, metadata
