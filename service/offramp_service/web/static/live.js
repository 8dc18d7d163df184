// Keeps each part that is marked `data-live` current. The attribute's value, if it has one, says
// when the part has changed.

const EVERY_MS = 2000;
const shown = new Map();

const versionOf = (part) => part.dataset.live || part.innerHTML;

function localize(part) {
  for (const time of part.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString();
  }
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(15 * EVERY_MS) });
  if (response.redirected) return location.reload(); // The session has ended.
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of fresh.querySelectorAll("[data-live]")) {
    if (!shown.has(part.id) || shown.get(part.id) === versionOf(part)) continue;
    shown.set(part.id, versionOf(part));
    localize(part);
    document.getElementById(part.id).replaceWith(part);
  }
}

async function keepCurrent() {
  if (!document.hidden) {
    const succeeded = await refresh().then(() => true, () => false);
    document.getElementById("stale").hidden = succeeded;
  }
  setTimeout(keepCurrent, EVERY_MS);
}

for (const part of document.querySelectorAll("[data-live]")) shown.set(part.id, versionOf(part));
localize(document);
if (shown.size) setTimeout(keepCurrent, EVERY_MS);
