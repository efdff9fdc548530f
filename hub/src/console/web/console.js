// Keeps an open page up to date, and says so when it is not. Every page is complete without this script.

/** How long the hub may take to answer. A look into a cluster can take 20 seconds. */
const DEADLINE_MS = 30_000;
/** Data that is older than its page's interval by this much is called stale. */
const STALE_AFTER_MS = 10_000;

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const banner = /** @type {HTMLElement} */ (document.getElementById("banner"));
const intervalMs = Number(main.dataset.refresh) * 1000;

/** The ETag of what the page shows. */
let version = "";
/** When what the page shows was last known to be true. */
let trueAt = Date.now();
/** Why the last request has failed, or the empty string. */
let trouble = "";

/** @param {number} time */
function ago(time) {
  const seconds = Math.max(0, (Date.now() - time) / 1000);
  if (seconds < 60) return "less than a minute ago";
  const format = new Intl.RelativeTimeFormat("en");
  if (seconds < 2 * 3600) return format.format(-Math.floor(seconds / 60), "minute");
  if (seconds < 2 * 86400) return format.format(-Math.floor(seconds / 3600), "hour");
  return format.format(-Math.floor(seconds / 86400), "day");
}

/** @param {ParentNode} root */
function showAges(root) {
  for (const time of root.querySelectorAll("time")) {
    const then = new Date(time.dateTime);
    time.title = then.toLocaleString();
    setText(time, ago(then.getTime()));
  }
}

/**
 * A write of the same text would end a selection, and be read out again.
 * @param {Node} node
 * @param {string | null} text
 */
function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/**
 * Makes `old` like `fresh`, and keeps the nodes that it can. So focus, scrolling and what is typed stay as they are.
 * @param {Node} old
 * @param {Node} fresh
 */
function morph(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) return setText(old, fresh.textContent);
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const kind = (/** @type {Node} */ node) => (node instanceof Element ? `${node.nodeName}#${node.id}` : "");
  const wanted = [...fresh.childNodes];
  const rest = [...old.childNodes];
  /** @type {Node | undefined} */
  let previous;
  for (const node of wanted) {
    // Text is matched only in its place, or the space after a new element would take the place of all up to the next.
    const index = node instanceof Element ? rest.findIndex((it) => kind(it) === kind(node)) : rest[0] instanceof Text ? 0 : -1;
    const [match] = index < 0 ? [] : rest.splice(index, 1);
    const next = previous ? previous.nextSibling : old.firstChild;
    for (const skipped of rest.splice(0, Math.max(index, 0))) skipped.remove();
    if (match) morph(match, node);
    else old.insertBefore(node, next);
    previous = match ?? node;
  }
  for (const node of rest) node.remove();
}

async function refresh() {
  const headers = version ? { "if-none-match": version } : undefined;
  const response = await fetch(location.href, { headers, redirect: "manual", signal: AbortSignal.timeout(DEADLINE_MS) });
  if (response.type === "opaqueredirect") return "Your session has ended. Reload the page to sign in.";
  if (response.status !== 304) {
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const fresh = page.querySelector("main#content");
    const cause = page.getElementById("cause")?.textContent ?? `The answer is ${response.status}.`;
    if (!fresh || response.status >= 500) return `The hub cannot answer. ${cause}`;
    showAges(fresh);
    morph(main, fresh);
    document.title = page.title;
    version = response.headers.get("etag") ?? "";
  }
  trueAt = Date.now() - Number(response.headers.get("spokesync-age")) * 1000;
  return "";
}

function showStanding() {
  const isStale = trouble !== "" || (intervalMs > 0 && Date.now() - trueAt > intervalMs + STALE_AFTER_MS);
  const since = new Date(trueAt).toLocaleTimeString();
  setText(banner, isStale ? `${trouble || "This page is stale."} What you see is from ${since}.` : "");
  document.body.classList.toggle("stale", isStale);
  showAges(main);
}

/** A page that nobody sees asks nothing, of the hub or of a cluster. */
async function seen() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

async function keepFresh() {
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, trouble ? 2000 : intervalMs));
    await seen();
    trouble = await refresh().catch(() => "The connection to the hub is lost.");
    showStanding();
  }
}

document.addEventListener("keydown", (event) => {
  const isTyping = event.target instanceof HTMLInputElement || event.target instanceof HTMLSelectElement;
  if (event.key === "/" && !isTyping && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    document.getElementById("search")?.focus();
  }
});

showStanding();
setInterval(showStanding, 1000);
if (intervalMs > 0) keepFresh();
