package dirsink

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/dispatch/internal/manifest"
)

// ledgerFile, in the state directory, is where a pull whose source has no chunk
// hashes notes its own. The sink only keeps it with the rest of the state.
const ledgerFile = "ledger"

// OpenLedger opens the ledger with the flags of os.OpenFile.
func (s *Sink) OpenLedger(flags int) (*os.File, error) {
	fd, err := fsys.Open(s.home.state, ledgerFile, flags|unix.O_APPEND, 0o666)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), ledgerFile), nil
}

// carryLedger follows the commit of a pull that was staged beside DEST. One file
// has no place for state. The ledger only saves work, so this may fail.
func (h *home) carryLedger() {
	if h.layout != newTree || fsys.Rename(h.state, ledgerFile, h.stage, manifest.StateDir+"/"+ledgerFile) != nil {
		_ = fsys.Remove(h.state, ledgerFile, false)
	}
}
