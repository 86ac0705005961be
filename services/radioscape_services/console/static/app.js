// Page routing and the connection status. A page module exports a function of its container and an abort signal.
import { ApiError, fetchJson, poll } from "./api.js";

const STATUS_TIMEOUT_MS = 12000; // exceeds two of the services' 5 s Redis timeouts, so that the error names a frozen Redis

const main = document.querySelector("main");
const navLinks = [...document.querySelectorAll("nav a")];
const connectionBadge = document.querySelector("#connection");
const connectionError = document.querySelector("#connection-error");
const signInForm = document.querySelector("#sign-in");
let pageController = new AbortController();

// The URL that `up` prints has its token in the fragment, which browsers omit from requests and from the Referer header.
function extractTokenFromUrl() {
  const token = location.hash.match(/^#token=([\w-]+)$/)?.[1];
  if (!token) return;
  sessionStorage.token = token;
  history.replaceState(null, "", location.pathname + location.search);
}

async function openPage() {
  extractTokenFromUrl();
  pageController.abort();
  pageController = new AbortController();
  const { signal } = pageController;
  const activeLink = navLinks.find((link) => link.hash === location.hash) ?? navLinks[0];
  for (const link of navLinks) link.ariaCurrent = link === activeLink ? "page" : null;
  document.title = `${activeLink.textContent} · Radioscape`;
  const pageModule = await import(`./pages/${activeLink.hash.slice(1)}.js`);
  if (signal.aborted) return;
  main.replaceChildren();
  pageModule.default(main, signal);
}

function renderConnectionStatus(error) {
  const needsToken = error?.status === 401;
  const text = !error ? "Connected" : needsToken ? (sessionStorage.token ? "Wrong token" : "Signed out") : "Disconnected; retrying";
  if (connectionBadge.textContent !== text) connectionBadge.textContent = text;
  const errorMessage = error && !needsToken ? error.message : "";
  if (connectionError.textContent !== errorMessage) connectionError.textContent = errorMessage;
  connectionBadge.className = `badge ${error ? "bad" : "good"}`;
  document.body.classList.toggle("disconnected", Boolean(error));
  signInForm.hidden = !needsToken;
  main.hidden = needsToken;
}

async function fetchStatus() {
  try {
    await fetchJson("system/status", { signal: AbortSignal.timeout(STATUS_TIMEOUT_MS) });
  } catch (error) {
    throw error instanceof ApiError ? error : new ApiError(0, "the console does not answer");
  }
}

signInForm.onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = signInForm.token.value.trim().replace(/[^ -~]/g, "?"); // header values must be printable ASCII
  signInForm.reset();
  openPage();
};
// By default the browser navigates to a file that is dropped outside a drop zone.
for (const type of ["dragover", "drop"]) addEventListener(type, (event) => event.preventDefault());
addEventListener("hashchange", openPage);
openPage(); // before polling, because it reads the token from the URL
poll(new AbortController().signal, 1000, fetchStatus, renderConnectionStatus);
