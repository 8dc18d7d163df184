// Keeps each part that is marked `data-live` current. The attribute's value, if it has one, says
// when the part has changed.

const EVERY_MS = 2000;
const CONTROLS = "a, button, input:not([type=hidden]), summary";
const shown = new Map();

const versionOf = (part) => part.dataset.live || part.innerHTML;
const identity = (control) =>
  control.id || control.getAttribute("href") || `${control.name} ${control.textContent}`;

function localize(part) {
  for (const time of part.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString();
  }
}

// The new part takes over the focus, what was typed, and what was unfolded.
function replace(old, part) {
  const focused = document.activeElement;
  const before = [...old.querySelectorAll(CONTROLS)];
  const after = Map.groupBy(part.querySelectorAll(CONTROLS), identity);
  old.replaceWith(part);
  for (const control of before) {
    const twin = after.get(identity(control))?.shift();
    if (!twin) continue;
    if (control.matches("input")) twin.value = control.value;
    if (control.matches("summary")) twin.parentElement.open = control.parentElement.open;
    if (control === focused) twin.focus({ preventScroll: true });
  }
}

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(15 * EVERY_MS) });
  // The session has ended, or what the page shows is gone.
  if (response.redirected || response.status === 404) {
    return location.replace(location.pathname + location.search);
  }
  if (!response.ok) throw new Error(response.statusText);
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
  for (const part of fresh.querySelectorAll("[data-live]")) {
    if (!shown.has(part.id) || shown.get(part.id) === versionOf(part)) continue;
    shown.set(part.id, versionOf(part));
    localize(part);
    replace(document.getElementById(part.id), part);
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
