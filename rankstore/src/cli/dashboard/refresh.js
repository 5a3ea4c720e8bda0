// Replaces only the parts of the page that have changed, so that a selection or a tooltip stays.
const PAUSE_MS = 3000;

async function refresh() {
  const response = await fetch(location.pathname, { cache: "no-store" });
  if (!response.ok) throw new Error(response.statusText);
  const parts = [...new DOMParser().parseFromString(await response.text(), "text/html").body.children];
  const shown = [...document.body.children];
  shown.slice(parts.length).forEach((part) => part.remove());
  parts.forEach((part, index) => {
    if (!shown[index]) document.body.append(part);
    else if (!shown[index].isEqualNode(part)) shown[index].replaceWith(part);
  });
}

async function keepFresh() {
  try {
    if (!document.hidden) await refresh();
  } catch {
    document.getElementById("trouble").textContent = "The dashboard does not answer, so this may be out of date.";
  }
  setTimeout(keepFresh, PAUSE_MS);
}

setTimeout(keepFresh, PAUSE_MS);
