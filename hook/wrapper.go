package hook

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/gpurun/gpurun/internal/config"
	"github.com/gpurun/gpurun/internal/program"
	"github.com/gpurun/gpurun/internal/state"
	"github.com/gpurun/gpurun/spec"
)

const specName = "config.json"

// Wrap does gpurun's part of a runtime command and then becomes the runtime.
// It returns only if it cannot, having also written why to the runtime's log.
func Wrap(args []string) error {
	line := parseCommandLine(args)
	err := wrap(line)
	reportInRuntimeLog(line, err)
	return err
}

func wrap(line commandLine) error {
	p := newPass("wrapper", line.id)
	runtime, err := FindRuntime(p.config)
	if err != nil {
		return err
	}
	// A wrapper that is installed under the runtime's name has just run itself.
	if runtime == os.Args[0] {
		return fmt.Errorf("%s is the wrapper itself; set runtime in gpurun's settings to the real runc or crun", runtime)
	}
	if line.flag("help") == "" {
		switch line.command {
		case "create", "run":
			err = p.conclude(p.editBundle(line, anyIdentity))
		case "restore":
			err = p.conclude(p.editBundle(line, func(now spec.Identity) error { return matchCheckpoint(line, now) }))
		case "checkpoint":
			noteCheckpoint(line, runtime)
		case "exec":
			mendProcess(line, runtime)
		}
	}
	if err != nil {
		return err
	}
	return fmt.Errorf("run %s: %w", runtime, syscall.Exec(runtime, append([]string{runtime}, line.words...), os.Environ()))
}

// FindRuntime returns the path of the low-level runtime.
func FindRuntime(c config.Config) (string, error) {
	if c.Runtime == "" {
		if path, ok := program.Find("/", "runc", "crun"); ok {
			return path, nil
		}
		return "", errors.New("neither runc nor crun is installed; install one, or set runtime in gpurun's settings")
	}
	path := c.Runtime
	if !filepath.IsAbs(path) {
		path, _ = program.Find("/", path)
	}
	if _, err := os.Stat(path); err != nil {
		return "", fmt.Errorf("runtime = %q in gpurun's settings is not installed; give its full path", c.Runtime)
	}
	return path, nil
}

func (p *pass) editBundle(line commandLine, vet func(spec.Identity) error) error {
	bundle := cmp.Or(line.flag("bundle"), ".")
	// crun looks for this one name in the bundle, and for others where it was started.
	path := cmp.Or(line.flag("config"), specName)
	if path == specName {
		path = spec.InBundle(bundle, specName)
	}
	s, err := loadSpec(path)
	if err != nil {
		return err
	}
	text, err := p.edit(s, bundle, vet)
	if err != nil || text == nil {
		return err
	}
	old, err := os.Stat(path)
	if err != nil {
		return err
	}
	// A spec can hold secrets, so the new one is as private as the old.
	return state.ReplaceWith(path, func(file *os.File) error {
		if owner := old.Sys().(*syscall.Stat_t); int(owner.Uid) != os.Geteuid() {
			_ = file.Chown(int(owner.Uid), int(owner.Gid)) // only root can
		}
		_, err := file.Write(text)
		return errors.Join(err, file.Chmod(old.Mode().Perm()))
	})
}

// reportInRuntimeLog writes where docker and containerd look for a runtime's
// error. They discard its standard error, which only podman shows.
func reportInRuntimeLog(line commandLine, failure error) {
	if line.flag("log") == "" {
		return
	}
	entry := []byte(Message(failure))
	if line.flag("log-format") == "json" {
		entry, _ = json.Marshal(map[string]string{"level": "error", "msg": string(entry), "time": time.Now().Format(time.RFC3339)})
	}
	if file, err := os.OpenFile(line.flag("log"), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644); err == nil {
		_, _ = file.Write(append(entry, '\n')) // standard error has it too
		file.Close()
	}
}
