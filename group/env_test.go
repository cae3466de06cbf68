package group

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func environmentOf(t testing.TB, variables string) environment {
	values := map[string]string{}
	for pair := range strings.FieldsSeq(variables) {
		name, value, _ := strings.Cut(pair, "=")
		values[name] = value
	}
	hosts := filepath.Join(t.TempDir(), "hosts")
	must(0, os.WriteFile(hosts, []byte("127.0.0.1\tlocalhost\n10.1.2.3\ttrain-3.workers.ml.svc.cluster.local\ttrain-3\n"), 0o600))
	return environment{func(name string) string { return values[name] }, func() (string, error) { return values["HOSTNAME"], nil }, hosts}
}

func TestFromEnv(t *testing.T) {
	const (
		torch = "RANK=3 WORLD_SIZE=8 MASTER_ADDR=gpu1 MASTER_PORT=29500 TORCHELASTIC_RUN_ID=none "
		slurm = "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=gpu[08-11,15],x SLURM_JOB_NODELIST=a[1-2]b[3,4] "
		ompi  = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 PMIX_NAMESPACE=9 "
		mpich = "PMI_RANK=3 PMI_SIZE=8 "
		pod   = "JOB_COMPLETION_INDEX=3 WORLD_SIZE=8 "
	)
	for variables, want := range map[string]Place{
		torch:         {3, 8, "gpu1", "torch/none/29500"},
		torch + slurm: {3, 8, "gpu1", "torch/none/29500"},
		torch + "HEADRACE_GROUP_ADDRESS=[::1]:9 HEADRACE_GROUP_JOB=x": {3, 8, "[::1]:9", "x"},
		"RANK=3 WORLD_SIZE=8 HEADRACE_GROUP_ADDRESS=gpu1:7000":        {3, 8, "gpu1:7000", ""},
		"RANK=0 WORLD_SIZE=1": {0, 1, "127.0.0.1", ""},
		slurm:                 {1, 2, "gpu08", "slurm/77/0"},
		slurm + "SLURM_HET_SIZE=2 SLURM_STEP_NODELIST=x": {1, 2, "x", "slurm/77/0"},
		slurm + mpich:                                            {1, 2, "gpu08", "slurm/77/0"}, // srun --mpi=pmi2
		ompi + "OMPI_COMM_WORLD_LOCAL_SIZE=8":                    {3, 8, "127.0.0.1", "ompi/9/"},
		ompi + "OMPI_COMM_WORLD_LOCAL_SIZE=4 MASTER_ADDR=gpu1":   {3, 8, "gpu1", "ompi/9/"},
		ompi + "OMPI_COMM_WORLD_LOCAL_SIZE=4 " + slurm:           {3, 8, "a1b3", "ompi/9/"},
		mpich + "MPI_LOCALNRANKS=8":                              {3, 8, "127.0.0.1", fmt.Sprint("mpich/", os.Getppid())},
		mpich + "MPI_LOCALNRANKS=4 MASTER_ADDR=a MASTER_PORT=12": {3, 8, "a", "mpich////12"},
		pod + "HOSTNAME=train-3":                                 {3, 8, "train-0.workers.ml.svc.cluster.local", "kubernetes/train"},
		pod + "HOSTNAME=other-3 MASTER_ADDR=head":                {3, 8, "head", "kubernetes/other"},
	} {
		if got, err := environmentOf(t, variables).place(); got != want || err != nil {
			t.Errorf("%s: got %+v and %v, want %+v", variables, got, err, want)
		}
	}
	for variables, says := range map[string]string{
		"":                                        "no launcher",
		"SLURM_PROCID=0 SLURM_NTASKS=4":           "no launcher",
		torch + "RANK=x":                          "RANK must be a number",
		torch + "RANK=8":                          "no rank 8",
		torch + "MASTER_ADDR=a/b":                 "the address of rank 0",
		"JOB_COMPLETION_INDEX=3":                  "WORLD_SIZE must be a number",
		slurm + "SLURM_HET_SIZE=2":                "set MASTER_ADDR",
		slurm + "SLURM_DISTRIBUTION=arbitrary":    "set MASTER_ADDR",
		pod + "HOSTNAME=other-3":                  "set MASTER_ADDR",
		ompi + "OMPI_COMM_WORLD_LOCAL_SIZE=4":     "set MASTER_ADDR",
		mpich + "MPI_LOCALNRANKS=4 MASTER_ADDR=a": "set MASTER_PORT",
	} {
		if _, err := environmentOf(t, variables).place(); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: got %v, want %q", variables, err, says)
		}
	}
}

func TestMeetingAvoidsTorchsPort(t *testing.T) {
	taken := portOf("x")
	place := must(environmentOf(t, fmt.Sprint("RANK=0 WORLD_SIZE=2 MASTER_ADDR=a HEADRACE_GROUP_JOB=x MASTER_PORT=", taken)).place())
	if portOf(place.Job) == taken {
		t.Errorf("%+v meets at torch's port", place)
	}
}

// What another rank says is decoded and merged, and may reach a terminal.
func FuzzMessage(f *testing.F) {
	f.Add(frame(message{Tally: &tally{Votes: []vote{{Call: "a", Count: 2}, {Call: "b", Declined: true}}}}))
	f.Add(frame(message{Faults: []fault{{1, lost, "\x1b[2J"}}, Bye: "done"}))
	f.Fuzz(func(t *testing.T, data []byte) {
		var m message
		if readFrame(bytes.NewReader(data), &m) != nil {
			return
		}
		if m.Tally != nil {
			var sum tally
			if sum.merge(*m.Tally); len(sum.Votes) > maxVotes || len(sum.Votes) > 1 && sum.dissenter() == nil {
				t.Errorf("%+v became %+v", m.Tally, sum)
			}
		}
		for _, fault := range m.Faults {
			if text := fault.decode().Error(); strings.ContainsAny(text, "\x1b\n\x00") || len(text) > 2*maxText {
				t.Errorf("%q", text)
			}
		}
	})
}
