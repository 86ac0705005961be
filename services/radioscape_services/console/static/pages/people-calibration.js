// The calibration wizard. Intervals use the sensor network's clock, and the server reads their frames from its history.
import { fetchJson } from "../api.js";
import { createCard, createErrorAlert, formatNumber, h, setChildren } from "../components.js";

const MIN_EMPTY_DURATION_S = 10;
const STAND_DURATION_S = 5;

/** Return `.element`, `.update(details)`, `.getMarkers()` for the positions to draw, and `.reset()`. */
export function createCalibrationWizard(floorView, signal) {
  let details, step, emptyIntervalS, stands, activeStand, resultMessage;
  const instructions = h("p", { role: "status" });
  const errorAlert = createErrorAlert();
  const [xInput, yInput] = ["x", "y"].map((name) => h("input.short", { type: "number", step: "any", required: true, name }));
  const positionForm = h("form.controls", { onsubmit: (event) => (event.preventDefault(), startStand([+xInput.value, +yInput.value])) },
    h("label", null, "x, m ", xInput), h("label", null, "y, m ", yInput), h("button", null, "I am standing here"));
  const nextButton = h("button.primary", { onclick: () => STEPS[step].advance() });
  const cancelButton = h("button", { onclick: reset }, "Cancel");
  const getNetworkTimeS = () => details?.activity.last_frame_time_s;

  const STEPS = {
    idle: {
      getInstructions: () => resultMessage ?? "First record the empty room, then show where you stand. Tracking goes on meanwhile.",
      buttonLabel: "Record the empty room",
      isReady: () => details?.activity.silent_s < 5,
      advance: () => setStep("empty", () => (emptyIntervalS = [getNetworkTimeS()])),
    },
    empty: {
      getInstructions: () => `Keep everyone out. ${formatNumber(getNetworkTimeS() - emptyIntervalS[0])} s recorded; ${MIN_EMPTY_DURATION_S} are needed, and a minute is best.`,
      buttonLabel: "Done recording",
      isReady: () => getNetworkTimeS() - emptyIntervalS[0] >= MIN_EMPTY_DURATION_S,
      advance: () => setStep("stands", () => emptyIntervalS.push(getNetworkTimeS())),
    },
    stands: {
      getInstructions: () =>
        activeStand
          ? `Stay there, alone, for ${STAND_DURATION_S} s…`
          : `Go in alone, and click on the plan where you are standing. ${stands.length} places so far; more are better, and none will do.`,
      buttonLabel: "Calibrate",
      isReady: () => !activeStand,
      advance: submitCalibration,
    },
    submitting: { getInstructions: () => "Calibrating…", buttonLabel: "Calibrate", isReady: () => false },
  };

  function setStep(name, updateState) {
    step = name;
    updateState?.();
    render();
  }

  function reset() {
    stands = [];
    activeStand = null;
    resultMessage = null;
    errorAlert.setError(null);
    setStep("idle");
  }

  function startStand(xyM) {
    if (step !== "stands" || activeStand) return;
    activeStand = { startS: getNetworkTimeS() + 1, xyM }; // the last frame is up to 1 s old
    render();
  }

  async function submitCalibration() {
    setStep("submitting");
    try {
      const tracker = await fetchJson("people/calibrate", { body: { site: details.site.name, empty_s: emptyIntervalS, stands }, signal });
      reset();
      setStep("idle", () => (resultMessage = `Tracker ${tracker.version} is in use. Expect an error of ${formatNumber(tracker.expected_error_m, 2)} m.`));
    } catch (error) {
      errorAlert.setError(error);
      setStep("stands");
    }
  }

  function render() {
    if (activeStand && getNetworkTimeS() - activeStand.startS >= STAND_DURATION_S) {
      stands.push([activeStand.startS, getNetworkTimeS(), ...activeStand.xyM]);
      activeStand = null;
    }
    setChildren(instructions, STEPS[step].getInstructions());
    setChildren(nextButton, STEPS[step].buttonLabel);
    nextButton.disabled = !STEPS[step].isReady();
    cancelButton.hidden = step === "idle" || step === "submitting";
    positionForm.hidden = step !== "stands";
    floorView.style.cursor = step === "stands" ? "crosshair" : "";
  }

  floorView.onclick = (event) => startStand(floorView.getPointerPositionM(event));
  reset();
  return {
    element: createCard("Calibration", null, instructions, h("div.controls", null, positionForm, nextButton, cancelButton), errorAlert),
    getMarkers: () => [...stands.map((stand) => stand.slice(2)), ...(activeStand ? [activeStand.xyM] : [])],
    update: (latestDetails) => setStep(step, () => (details = latestDetails)),
    reset,
  };
}
