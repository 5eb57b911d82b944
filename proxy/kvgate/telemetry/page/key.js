// The admin key, which comes from the start-up link or from the form. It is kept for this tab and
// sent as a header. A cookie would also go to every other port of the host.

const KEY_ITEM = "kvgate-admin-key";
const signIn = document.getElementById("sign-in");

function keepKey(text) {
  // No key has other characters, and with some of them the browser would send no request at all.
  sessionStorage.setItem(KEY_ITEM, text.trim().replace(/[^!-~]/g, "?"));
}

function storedKey() {
  try {
    return sessionStorage.getItem(KEY_ITEM);
  } catch {
    return null; // The browser blocks storage. The page still works where it needs no key.
  }
}

// The address is relative, so that the page also works under a reverse proxy's path prefix.
function fetchWithKey(address, options) {
  const headers = storedKey() ? { Authorization: `Bearer ${storedKey()}` } : {};
  return fetch(address, { cache: "no-store", headers, ...options });
}

function askForKey() {
  const title = storedKey() ? "That key is not valid." : "This page needs a key.";
  showVerdict(verdict("warn", title, "Enter one of admin.api_keys. If none is set, open the link that kvgate printed when it started."));
  show("process");
  show("spans");
  if (!signIn.hidden) return;
  signIn.hidden = false;
  signIn.elements.key.focus();
}

// A browser sends no header when it follows a link, so the page fetches what the link leads to.
for (const link of document.querySelectorAll("nav a")) {
  link.addEventListener("click", async (event) => {
    if (!storedKey()) return;
    event.preventDefault();
    const text = await (await fetchWithKey(link.href)).text();
    location.assign(URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" })));
  });
}

const linkedToken = new URLSearchParams(location.search).get("token");
if (linkedToken) {
  history.replaceState(null, "", location.pathname + location.hash);
  keepKey(linkedToken);
}
