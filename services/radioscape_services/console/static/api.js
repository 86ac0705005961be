// HTTP requests to the console's server. Pages poll instead of receiving pushes, so nothing queues for a slow or hidden tab.

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status; // the HTTP status, or 0 if there was no response
  }
}

/** Request `path` and resolve to the Response. `body` is sent as is if it is FormData, and as JSON otherwise. */
export async function fetchResponse(path, { body, signal } = {}) {
  const headers = { "X-Radioscape": "1" };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  if (body !== undefined && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(`api/${path}`, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new ApiError(0, "the console does not answer");
  });
  if (response.ok) return response;
  const defaultMessage = response.status === 413 ? "the upload is too large; use the command" : response.statusText;
  throw new ApiError(response.status, (await response.json().catch(() => ({}))).error ?? defaultMessage);
}

export const fetchJson = async (path, options) => (await fetchResponse(path, options)).json();

/**
 * Call `callback` every `periodMs` until `signal` aborts. Calls never overlap, and pause while the tab is hidden.
 * `onResult` receives each call's error, or null on success.
 */
export async function poll(signal, periodMs, callback, onResult = () => {}) {
  while (!signal.aborted) {
    let nextCallMs = performance.now() + periodMs;
    if (document.hidden) nextCallMs += 250;
    else {
      try {
        await callback();
        onResult(null);
      } catch (error) {
        if (signal.aborted) return;
        if (!(error instanceof ApiError)) console.error(error);
        onResult(error);
        nextCallMs = performance.now() + Math.max(periodMs, 1000);
      }
    }
    await new Promise((resolve) => setTimeout(resolve, nextCallMs - performance.now()));
  }
}
