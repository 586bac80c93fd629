package plan

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/gpurun/gpurun/internal/config"
	"github.com/gpurun/gpurun/internal/image"
	"github.com/gpurun/gpurun/internal/program"
	"github.com/gpurun/gpurun/internal/state"
	"github.com/gpurun/gpurun/policy"
)

// NRI and CDI edit a spec before the container has a root. They plan for an
// Unseen image, and add FinishHook, which plans again for the real one.

// Unseen describes a container whose image cannot be read yet. It is taken to be
// the usual one: writable, and with nothing in the driver's way.
func Unseen(mounts []specs.Mount, env policy.Env) Container {
	return Container{Container: image.Container{Files: noFiles{}, Writable: true, Mounts: mounts, Env: env, NoPrecautions: true}, early: true}
}

type noFiles struct{}

func (noFiles) Type(string) (fs.FileMode, bool)    { return fs.ModeIrregular, false }
func (noFiles) Target(string) string               { return "" }
func (noFiles) Open(string) (image.File, error)    { return nil, fs.ErrNotExist }
func (noFiles) List(string, int) ([]string, error) { return nil, fs.ErrNotExist }

// FinishHook returns the createRuntime hook, which finds this program's settings.
func FinishHook() (specs.Hook, error) {
	path, err := program.Sibling("gpurun-hook")
	if err != nil {
		return specs.Hook{}, err
	}
	if _, err := os.Stat(path); err != nil {
		return specs.Hook{}, policy.Refuse(policy.CauseFailure, "%s is missing", path).WithFix("install gpurun's programs side by side")
	}
	variables, err := config.HookVariables()
	return specs.Hook{Path: path, Args: []string{"gpurun-hook", "finish"}, Env: append(program.Env(), variables...)}, err
}

// The variables by which a CDI spec tells its hook what it was made from.
const (
	// StampVariable holds the Stamp of the host as it was.
	StampVariable = "GPURUN_CDI_STAMP"
	// RefreshVariable holds the command that writes the spec anew.
	RefreshVariable = "GPURUN_CDI_REFRESH"
)

// Stamp changes with all that a CDI spec depends on: the driver's files, what
// each name means, and what the host allows. A reboot alone leaves it as it is.
func (d Decision) Stamp() string {
	text := fmt.Appendln(nil, d.Machine.Driver.Build, d.Machine.Config.Limits.BarredCapabilities)
	for _, device := range d.Host.Devices() {
		text = fmt.Appendln(text, device.Index(), device.UUID(), device.GPU.Minor, device.Slice)
	}
	return state.Digest(text)
}

// ForCDI returns the decision with a stage of CDI's own. Only a new spec sweeps
// that stage, so an old one still mounts, and reaches the hook that says how to
// refresh it. And a mount from there vouches for no record that an image forged.
func (d Decision) ForCDI() Decision {
	d.Machine.Config.StateDir = filepath.Join(d.Machine.Config.StateDir, "cdi")
	return d
}
